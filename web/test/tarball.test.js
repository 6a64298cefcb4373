import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { cp, mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { test } from 'node:test';
import { launch, serve } from '../tools/browser.js';

const WEB = `${import.meta.dirname}/..`;
const MAIN = `
/// <reference types="vite/client" />
import { Tensor, TrainingSession } from 'onnxgrad-web';
import { env } from 'onnxruntime-web';
import mjs from 'onnxruntime-web/ort-wasm-simd-threaded.jsep.mjs?url';
import wasm from 'onnxruntime-web/ort-wasm-simd-threaded.jsep.wasm?url';

env.wasm.wasmPaths = { mjs, wasm };
env.wasm.numThreads = 2;
const session = await TrainingSession.create({ url: 'out' });
const feeds = {
  x: new Tensor('float32', [1, 2, 3, -1, 0, 2], [2, 3]),
  target: new Tensor('float32', [1, 0, 0, 1], [2, 2]),
};
const losses: number[] = [];
session.setLearningRate(0.05);
for (let step = 0; step < 40; step++) {
  const { loss } = await session.runTrainStep(feeds);
  await session.runOptimizerStep();
  await session.lazyResetGrad();
  losses.push(Number(loss.data[0]));
}
document.body.appendChild(document.createElement('output')).value = JSON.stringify(losses);
`;

test('the packed tarball trains in a fresh Vite project', async (t) => {
  const project = await mkdtemp(`${tmpdir()}/onnxgrad-web-`);
  t.after(() => rm(project, { recursive: true }));
  const run = (program, ...words) =>
    execFileSync(program, words, { cwd: project, encoding: 'utf8' }).trim();
  await writeFile(`${project}/package.json`, '{ "type": "module" }');
  await writeFile(`${project}/index.html`, '<body><script type="module" src="main.ts"></script>');
  await writeFile(`${project}/main.ts`, MAIN);
  await cp(`${WEB}/../tests/released/275ab18/standard`, `${project}/public/out`, {
    recursive: true,
  });

  // Packing would build dist/ again, which other tests may be reading.
  const tarball = run('npm', 'pack', '--silent', '--ignore-scripts', WEB);
  const { devDependencies } = JSON.parse(await readFile(`${WEB}/package.json`));
  const others = ['onnxruntime-web', 'vite'].map((name) => `${name}@${devDependencies[name]}`);
  run('npm', 'install', '--prefer-offline', '--ignore-scripts', '--no-audit', tarball, ...others);
  run(`${WEB}/node_modules/.bin/tsc`, '--noEmit', '--strict', '--skipLibCheck', 'main.ts');
  run('npx', 'vite', 'build', '--logLevel', 'error');

  const { createServer } = await import(`${project}/node_modules/vite/dist/node/index.js`);
  const server = { host: '127.0.0.1', port: 0 };
  const development = await (await createServer({ root: project, server })).listen();
  const [built, browser] = await Promise.all([serve(`${project}/dist`), launch()]);
  try {
    for (const url of [built.url, development.resolvedUrls.local[0]]) {
      const page = await browser.newPage();
      page.on('pageerror', (error) => t.diagnostic(error.message));
      await page.goto(url);
      const losses = JSON.parse(await page.textContent('output', { timeout: 120_000 }));
      assert.ok(losses.at(-1) < losses[0] / 2, `${losses}`);
    }
  } finally {
    await Promise.all([browser, built, development].map((each) => each.close()));
  }
});
