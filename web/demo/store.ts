// What the page keeps over a reload.

import { CLASSES, type Drawing } from './drawings.js';
import type { Progress } from './worker.js';

export interface Saved {
  /** One for each class of the head. */
  symbols: { name: string; examples: Drawing[] }[];
  shown: number;
  curve: Progress[];
  checkpoint?: number[];
  /** Whether the examples have changed since the checkpoint was trained. */
  isStale?: boolean;
}

const KEY = 'onnxgrad-demo-1';

export function blank(): Saved {
  const symbols = Array.from({ length: CLASSES }, () => ({ name: '', examples: [] }));
  return { symbols, shown: 2, curve: [] };
}

export function load(): Saved {
  try {
    return { ...blank(), ...JSON.parse(localStorage.getItem(KEY) ?? '{}') };
  } catch {
    return blank(); // The browser forbids storage, which `save` reports.
  }
}

/** Whether the browser took it. */
export function save(saved: Saved): boolean {
  try {
    localStorage.setItem(KEY, JSON.stringify(saved));
    return true;
  } catch {
    return false;
  }
}
