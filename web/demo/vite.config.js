import { defineConfig } from 'vite';

export default defineConfig({
  base: './',
  publicDir: '../build/demo-public',
  build: { outDir: '../build/demo', emptyOutDir: true, reportCompressedSize: false },
  worker: { format: 'es' },
  // The build without WebGPU is half as large.
  resolve: { alias: [{ find: /^onnxruntime-web$/, replacement: 'onnxruntime-web/wasm' }] },
});
