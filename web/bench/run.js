// usage: node run.js FOLDER NETWORK THREADS TURNS
// Prints, as JSON, each backend's first losses and the seconds of a step in each of its turns.

import { cp } from 'node:fs/promises';
import { bundle, launch, serve } from '../tools/browser.js';

const BACKENDS = ['onnxgrad', 'wasm', 'webgl', 'cpu'];
const TURN_SECONDS = 0.25;

const [folder = '', network = '', threads, turns] = process.argv.slice(2);
await bundle(import.meta.dirname, folder);
const tfjs = `${import.meta.dirname}/../node_modules/@tensorflow/tfjs-backend-wasm/wasm-out`;
await cp(tfjs, `${folder}/tfjs`, { recursive: true });
const [server, browser] = await Promise.all([serve(folder), launch()]);

/** @type {Record<string, {losses: number[], samples: number[]} | {error: string}>} */
const results = {};
const runners = [];
for (const backend of BACKENDS) {
  // A page of its own for each count of threads, since more are not always faster.
  const isThreaded = backend === 'onnxgrad' || backend === 'wasm';
  for (const count of new Set([1, isThreaded ? Number(threads) : 1])) {
    const name = isThreaded ? `${backend}, ${count} thread${count > 1 ? 's' : ''}` : backend;
    const page = await browser.newPage();
    // An error in one of its threads would leave the backend's promise open for ever.
    page.on('pageerror', (error) => {
      console.error(`${name}: ${error}`);
      page.close();
    });
    await page.goto(server.url);
    /** @param {number} steps */
    const time = (steps) => page.evaluate((steps) => benchmark.timeSteps(steps), steps);
    try {
      const setup = /** @type {const} */ ([network, backend, count]);
      await page.evaluate((setup) => benchmark.start(...setup), setup);
      const { losses } = await time(3);
      const steps = Math.ceil(TURN_SECONDS / (await time(1)).seconds);
      const result = { losses, samples: /** @type {number[]} */ ([]) };
      results[name] = result;
      runners.push(async () => result.samples.push((await time(steps)).seconds));
    } catch (error) {
      results[name] = { error: `${error}`.split('\n')[0] ?? '' };
    }
  }
}
// They take turns, since the speed of a shared machine drifts.
for (let turn = 0; turn < Number(turns); turn++) {
  for (const runner of runners) await runner();
}
console.log(JSON.stringify(results));
await Promise.all([browser.close(), server.close()]);
