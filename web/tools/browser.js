// Builds and serves a page, and opens headless Chromium, for the tests and the benchmark.

import { execFileSync } from 'node:child_process';
import { chromium } from 'playwright-core';
import { build, preview } from 'vite';

/** @param {string[]} flags */
export function launch(...flags) {
  const name = process.env.CHROMIUM ?? 'chromium';
  const executablePath = execFileSync('which', [name], { encoding: 'utf8' }).trim();
  return chromium.launch({ executablePath, args: flags });
}

/**
 * Serves a folder on a free port, with the headers that WebAssembly's threads need.
 * @param {string} folder
 */
export async function serve(folder) {
  const headers = {
    'Cross-Origin-Opener-Policy': 'same-origin',
    'Cross-Origin-Embedder-Policy': 'require-corp',
  };
  const server = await preview({
    configFile: false,
    appType: 'mpa',
    build: { outDir: folder },
    preview: { host: '127.0.0.1', port: 0, headers },
  });
  return { url: server.resolvedUrls?.local[0] ?? '', close: () => server.close() };
}

/**
 * Builds the page in `root` into `folder`, beside what is there.
 * @param {string} root
 * @param {string} folder
 */
export async function bundle(root, folder) {
  await build({
    root,
    logLevel: 'error',
    worker: { format: 'es' },
    // TensorFlow.js makes its threads' script from a function's text, which minifying breaks.
    build: { outDir: folder, emptyOutDir: false, reportCompressedSize: false, minify: false },
  });
}
