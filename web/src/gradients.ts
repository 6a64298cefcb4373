// Sums of gradients over several train steps.

import { Float16Array } from '@petamoriken/float16';
import { Tensor } from 'onnxruntime-web';
import type { Port } from './manifest.js';
import { widened, zerosFor } from './tensors.js';

export class Gradients {
  readonly #sums = new Map<string | undefined, Tensor>();

  /** Takes the tensor over. */
  set(port: Port, gradient: Tensor): void {
    this.#sums.set(port.of, gradient);
  }

  add(port: Port, gradient: Tensor): void {
    // A sum in float16 would lose small addends.
    const sum = widened(this.#sums.get(port.of) ?? zerosFor(port));
    const total = sum.data as Float32Array;
    const addend = widened(gradient).data as Float32Array;
    for (let i = 0; i < total.length; i++) total[i] = (total[i] as number) + (addend[i] as number);
    this.#sums.set(port.of, sum);
  }

  /** The sum, in the type that this input of the optimizer model has. */
  get(port: Port): Tensor {
    const sum = this.#sums.get(port.of) ?? zerosFor(port);
    if (sum.type === port.dtype) return sum;
    const halves = new Float16Array(sum.data as Float32Array);
    return new Tensor('float16', new Uint16Array(halves.buffer), sum.dims);
  }

  clear(): void {
    this.#sums.clear();
  }
}
