// The gradients of the train steps since the last reset, as in train/gradients.h.

import { Float16Array } from '@petamoriken/float16';
import { Tensor } from 'onnxruntime-web';
import type { Port } from './manifest.js';
import { widened } from './tensors.js';

/** Tensors by the name of their parameter. */
export type ByParameter = Map<string, Tensor>;

/** After n batches the sums are n times the weighted mean of the batches' gradients. */
export class Gradients {
  #sums: ByParameter = new Map();
  #batches = 0;
  #weight = 0;
  #areNew = false;

  reset(): void {
    this.#sums = new Map();
    this.#batches = this.#weight = 0;
    this.#areNew = false;
  }

  /** Takes the tensors over. */
  addBatch(gradients: ByParameter, weight: number): void {
    const earlier = this.#batches;
    const total = this.#weight + weight;
    // Without any weight yet, all gradients are zero.
    const added = total === 0 ? 1 : ((earlier + 1) * weight) / total;
    const kept = total === 0 ? 1 : ((earlier + 1) * this.#weight) / (earlier * total);
    for (const [name, gradient] of gradients) {
      const before = this.#sums.get(name);
      // A sum in float16 would lose small addends.
      const sum = before ? widened(before) : gradient;
      this.#sums.set(name, sum);
      if (!before) continue;
      const elements = sum.data as Float32Array;
      const addend = widened(gradient).data as Float32Array;
      for (let i = 0; i < elements.length; i++) {
        elements[i] = kept * (elements[i] as number) + added * (addend[i] as number);
      }
    }
    this.#batches++;
    this.#weight = total;
    this.#areNew = true;
  }

  /** The sums times `scale`, as feeds for these inputs of the optimizer model. */
  take(ports: Port[], scale: number): Record<string, Tensor> {
    if (!this.#areNew) {
      throw new Error(
        'the optimizer has no new gradients since the last update or reset. Call runTrainStep, ' +
          'runOptimizerStep and lazyResetGrad in this order.',
      );
    }
    this.#areNew = false;
    return Object.fromEntries(
      ports.map((port) => [
        port.name,
        scaled(this.#sums.get(port.of ?? '') as Tensor, scale, port),
      ]),
    );
  }
}

function scaled(sum: Tensor, scale: number, { dtype }: Port): Tensor {
  if (scale === 1 && sum.type === dtype) return sum;
  const elements = (widened(sum).data as Float32Array).map((element) => element * scale);
  if (dtype !== 'float16') return new Tensor(elements, sum.dims);
  return new Tensor('float16', new Uint16Array(new Float16Array(elements).buffer), sum.dims);
}
