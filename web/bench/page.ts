// One training step of a network, on onnxgrad-web or on a backend of TensorFlow.js.

import '@tensorflow/tfjs-backend-cpu';
import '@tensorflow/tfjs-backend-webgl';
import { setThreadsCount, setWasmPaths } from '@tensorflow/tfjs-backend-wasm';
import * as tf from '@tensorflow/tfjs-core';
import '@tensorflow/tfjs-core/dist/register_all_gradients.js';
import { Tensor, TrainingSession } from 'onnxgrad-web';
import { env } from 'onnxruntime-web';
import mjs from 'onnxruntime-web/ort-wasm-simd-threaded.jsep.mjs?url';
import wasm from 'onnxruntime-web/ort-wasm-simd-threaded.jsep.wasm?url';

/** As benchmarks/browser.py writes it. The weights are in the layout of TensorFlow.js. */
interface Job {
  input: number[];
  weights: { shape: number[]; values: number[] }[];
}
type Step = () => Promise<number>;

const CLASSES = 10;
const RATE = 0.001;

const pixelsOf = ({ input }: Job): Float32Array =>
  Float32Array.from({ length: tf.util.sizeFromShape(input) }, (_, i) => Math.sin(i * i));
const labelsOf = ({ input }: Job): number[] =>
  Array.from({ length: input[0] as number }, (_, i) => i % CLASSES);

async function onnxgrad(url: string, job: Job, threads: number): Promise<Step> {
  env.wasm.numThreads = threads;
  env.wasm.wasmPaths = { mjs, wasm }; // Or else each thread would run this whole bundle.
  const session = await TrainingSession.create({ url });
  session.setLearningRate(RATE);
  const feeds = {
    x: new Tensor(pixelsOf(job), job.input),
    labels: new Tensor('int64', labelsOf(job)),
  };
  return async () => {
    const { loss } = await session.runTrainStep(feeds);
    await session.runOptimizerStep();
    await session.lazyResetGrad();
    return Number(loss?.data[0]);
  };
}

function forward(input: tf.Tensor, weights: tf.Tensor[]): tf.Tensor {
  let x = input;
  for (let i = 0; i < weights.length; i += 2) {
    const [weight, bias] = weights.slice(i) as [tf.Tensor, tf.Tensor];
    const activation = i + 2 < weights.length ? 'relu' : 'linear';
    if (weight.rank === 4) {
      const operands = { x: x as tf.Tensor4D, filter: weight as tf.Tensor4D, bias };
      x = tf.fused.conv2d({ ...operands, strides: 1, pad: 'same', activation });
      x = tf.maxPool(x as tf.Tensor4D, 2, 2, 'valid');
    } else {
      const a = tf.reshape(x, [input.shape[0] as number, -1]);
      x = tf.fused.matMul({ a, b: weight, bias, activation });
    }
  }
  return x;
}

async function tensorflow(backend: string, job: Job, threads: number): Promise<Step> {
  setWasmPaths('tfjs/');
  setThreadsCount(threads);
  tf.enableProdMode();
  if (!(await tf.setBackend(backend))) throw new Error('the backend does not start');
  const weights = job.weights.map(({ shape, values }) => tf.variable(tf.tensor(values, shape)));
  // With one channel, an image has the same elements in either layout.
  const [batch = 0, , ...sides] = job.input;
  const x = tf.tensor(pixelsOf(job), sides.length ? [batch, ...sides, 1] : job.input);
  const labels = tf.oneHot(labelsOf(job), CLASSES);
  const optimizer = tf.train.adam(RATE, 0.9, 0.999, 1e-8);
  const objective = (): tf.Scalar => tf.losses.softmaxCrossEntropy(labels, forward(x, weights));
  return async () => {
    const loss = optimizer.minimize(objective, true) as tf.Scalar;
    await weights.at(-1)?.data(); // A GPU may not have finished the update yet.
    const value = await loss.array();
    loss.dispose();
    return value;
  };
}

let step: Step;
const bench = {
  async start(network: string, backend: string, threads: number): Promise<void> {
    const job = await (await fetch(`${network}/job.json`)).json();
    step = await (backend === 'onnxgrad'
      ? onnxgrad(network, job, threads)
      : tensorflow(backend, job, threads));
  },
  async timeSteps(count: number): Promise<{ losses: number[]; seconds: number }> {
    const [start, losses] = [performance.now(), [] as number[]];
    while (losses.length < count) losses.push(await step());
    return { losses, seconds: (performance.now() - start) / 1000 / count };
  },
};

declare global {
  var benchmark: typeof bench;
}
globalThis.benchmark = bench;
