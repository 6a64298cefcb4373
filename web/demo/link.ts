// The page's line to the worker. A worker that has failed is replaced, since onnxruntime-web does
// not try to load twice.

import { type Remote, wrap } from 'comlink';
import type { Trainer } from './worker.js';

const PATIENCE_MS = 5000;

type Task<T> = (trainer: Remote<Trainer>, onProgress: () => void) => Promise<T>;

export class Link {
  /** A slow load is only reported, never given up: it may be a slow network. */
  trouble: 'slow' | 'failed' | undefined;
  readonly #slowTasks = new Set<unknown>();
  #line: ReturnType<typeof connect> | undefined;

  constructor(private readonly onTrouble: () => void) {}

  /** Gives nothing if the task fails or is stopped. */
  async run<T>(task: Task<T>): Promise<T | undefined> {
    this.#line ??= connect();
    const line = this.#line;
    const timer = setTimeout(() => {
      this.#slowTasks.add(task);
      this.#report('slow');
    }, PATIENCE_MS);
    const onProgress = (): void => {
      clearTimeout(timer);
      this.#slowTasks.delete(task);
      if (line === this.#line && this.#slowTasks.size === 0) this.#report(undefined);
    };
    try {
      const result = await Promise.race([task(line.trainer, onProgress), line.ended]);
      onProgress();
      return result;
    } catch (error) {
      clearTimeout(timer);
      if (line !== this.#line) return undefined;
      console.error(error);
      this.stop();
      this.#report('failed');
      return undefined;
    }
  }

  stop(): void {
    this.#line?.end();
    this.#line = undefined;
    this.#slowTasks.clear();
    this.#report(undefined);
  }

  #report(trouble: Link['trouble']): void {
    if (trouble === this.trouble) return;
    this.trouble = trouble;
    this.onTrouble();
  }
}

function connect(): { trainer: Remote<Trainer>; ended: Promise<never>; end: () => void } {
  const worker = new Worker(new URL('./worker.ts', import.meta.url), { type: 'module' });
  let end = (): void => {};
  const ended = new Promise<never>((_, reject) => {
    worker.onerror = () => reject(new Error('the worker did not start'));
    end = () => {
      worker.terminate();
      reject(new Error('the worker was stopped'));
    };
  });
  return { trainer: wrap<Trainer>(worker), ended, end };
}
