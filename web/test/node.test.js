import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { test } from 'node:test';
import { setImmediate } from 'node:timers/promises';
import { Tensor, TrainingSession } from 'onnxgrad-web';
import { InferenceSession } from 'onnxruntime-web';
import { SESSION_SWITCHES } from '../dist/artifacts.js';

const fromRoot = (path) => readFile(new URL(`../../${path}`, import.meta.url));
const read = (name) => fromRoot(`tests/released/275ab18/standard/${name}`);

// The runtime creates its heap when the first session starts.
let heap;
WebAssembly.Memory = class extends WebAssembly.Memory {
  constructor(limits) {
    super(limits);
    heap = this;
  }
};

function batch(rows) {
  const waves = (width) => Float32Array.from({ length: rows * width }, (_, i) => Math.sin(i * i));
  return { x: new Tensor(waves(3), [rows, 3]), target: new Tensor(waves(2), [rows, 2]) };
}

const step = (session, feeds) => [
  session.runTrainStep(feeds),
  session.runOptimizerStep(),
  session.lazyResetGrad(),
];

test('1,000 steps leak no tensor, in JavaScript or in WebAssembly', async (t) => {
  const seen = [];
  const { run } = InferenceSession.prototype;
  t.after(() => Object.assign(InferenceSession.prototype, { run }));
  InferenceSession.prototype.run = async function (feeds) {
    const outputs = await run.call(this, feeds);
    for (const tensor of [feeds, outputs].flatMap(Object.values)) seen.push(new WeakRef(tensor));
    return outputs;
  };
  const session = await TrainingSession.create({ read });
  const { x, target } = batch(8192); // One of these in each step would outgrow the heap.
  const usageAfter = async (steps) => {
    for (let i = 0; i < steps; i++) {
      await Promise.all(step(session, { x: x.reshape(x.dims), target }));
    }
    await setImmediate();
    gc();
    const living = new Set(seen.map((reference) => reference.deref()).filter(Boolean));
    return { tensors: living.size, heap: heap.buffer.byteLength };
  };
  const early = await usageAfter(20);
  assert.ok(early.tensors > 0 && early.heap < 1000 * target.data.byteLength);
  assert.deepEqual(await usageAfter(1000), early);
  await session.release();
});

test('calls take effect in order, awaited or not', async () => {
  const [patient, hasty] = await Promise.all([1, 2].map(() => TrainingSession.create({ read })));
  const feeds = batch(5);
  for (const rate of [0.1, 0.02]) {
    hasty.setLearningRate(rate);
    step(hasty, feeds);
  }
  for (const rate of [0.1, 0.02]) {
    patient.setLearningRate(rate);
    await patient.runTrainStep(feeds);
    await patient.runOptimizerStep();
    await patient.lazyResetGrad();
  }
  assert.deepEqual(await hasty.saveCheckpoint(), await patient.saveCheckpoint());
});

test('cancelling fails the pending steps, which change nothing', async () => {
  const session = await TrainingSession.create({ read });
  const before = await session.saveCheckpoint();
  const pending = [session.runTrainStep(batch(2)), session.runOptimizerStep()];
  session.cancel();
  for (const step of pending) await assert.rejects(step, { name: 'AbortError' });
  assert.deepEqual(await session.saveCheckpoint(), before);
  await session.runTrainStep(batch(2));
  await session.runOptimizerStep();
  assert.notDeepEqual(await session.saveCheckpoint(), before);
});

test('a set without a prediction model says how to get one', async () => {
  const session = await TrainingSession.create({ read });
  await assert.rejects(session.predict(batch(2)), /no prediction model.*generate-artifacts/);
});

test("the session switches are the other drivers'", async () => {
  const header = await fromRoot('include/onnxgrad/runtime.h');
  const listed = [...`${header}`.matchAll(/"session\.(\w+)"/g)].map(([, name]) => name);
  assert.deepEqual(Object.keys(SESSION_SWITCHES), listed);
});
