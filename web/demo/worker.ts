// Trains the new head and guesses, off the page's thread.

import { expose } from 'comlink';
import { Tensor, TrainingSession } from 'onnxgrad-web';
import { env } from 'onnxruntime-web';
import { CLASSES, type Drawing, fitted, paint, SIDE } from './drawings.js';

/** The loss and the accuracy of one step. */
export type Progress = [number, number];
type Report = (progress: Progress, steps: number) => void;

const STEPS = 120;
const BATCH_SIZE = 24;
const LEARNING_RATE = 0.005;
const SHAKE = 0.25; // A few examples go a long way if each step sees them distorted anew.

env.wasm.numThreads = 1; // The network is small, and further threads would each run this file.

const context = new OffscreenCanvas(SIDE, SIDE).getContext('2d', {
  willReadFrequently: true,
}) as OffscreenCanvasRenderingContext2D;
let trained: TrainingSession | undefined;

function pixelsOf(drawings: Drawing[], shake = 0): Tensor {
  const pixels = new Float32Array(drawings.length * SIDE * SIDE);
  drawings.forEach((drawing, index) => {
    paint(context, drawing, 2 / SIDE, fitted(drawing, shake));
    const { data } = context.getImageData(0, 0, SIDE, SIDE);
    for (let i = 0; i < SIDE * SIDE; i++) {
      pixels[index * SIDE * SIDE + i] = (data[4 * i + 3] as number) / 255;
    }
  });
  return new Tensor(pixels, [drawings.length, 1, SIDE, SIDE]);
}

function scoresOf(logits: Tensor | undefined, row: number): number[] {
  return [...((logits as Tensor).data as Float32Array).slice(row * CLASSES, (row + 1) * CLASSES)];
}

function pick<T>(choices: T[]): T {
  return choices[Math.floor(Math.random() * choices.length)] as T;
}

const trainer = {
  /** Trains a fresh head on each class's examples, and gives its checkpoint. */
  async train(url: string, examples: Drawing[][], report: Report): Promise<Uint8Array> {
    const session = await TrainingSession.create({ url });
    session.setLearningRate(LEARNING_RATE);
    const classes = examples.flatMap((drawings, label) => (drawings.length ? [label] : []));
    for (let step = 0; step < STEPS; step++) {
      const labels = Array.from({ length: BATCH_SIZE }, () => pick(classes));
      const drawings = labels.map((label) => pick(examples[label] as Drawing[]));
      const { loss, logits } = await session.runTrainStep({
        pixels: pixelsOf(drawings, SHAKE),
        labels: new Tensor('int64', labels),
      });
      await session.runOptimizerStep();
      await session.lazyResetGrad();
      const right = labels.filter((label, row) => {
        const scores = scoresOf(logits, row);
        return scores[label] === Math.max(...scores);
      });
      report([Number(loss?.data[0]), right.length / BATCH_SIZE], STEPS);
    }
    await trained?.release();
    trained = session;
    return session.saveCheckpoint();
  },

  async restore(url: string, checkpoint: Uint8Array): Promise<void> {
    trained = await TrainingSession.create({ url, checkpoint });
  },

  /** A probability for each class. */
  async guess(drawing: Drawing): Promise<number[]> {
    const results = await trained?.predict({ pixels: pixelsOf([drawing]) });
    const scores = scoresOf(results?.logits, 0);
    const weights = scores.map((score) => Math.exp(score - Math.max(...scores)));
    const total = weights.reduce((sum, weight) => sum + weight);
    return weights.map((weight) => weight / total);
  },
};

export type Trainer = typeof trainer;
expose(trainer);
