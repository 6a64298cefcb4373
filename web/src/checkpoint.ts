// Checkpoints in the safetensors format, with the metadata that checkpoint/safetensors.cc describes.

import { isSafeNumber, parse, stringify } from 'lossless-json';
import type { Tensor } from 'onnxruntime-web';
import { bytesOf, countOf, elementSize, makeTensor, storedType, TYPES } from './tensors.js';

export interface Extras {
  frozen?: string[];
  optimizer?: {
    step: number;
    learning_rate: { float: string };
    state?: Record<string, string[]>;
  };
  properties?: Record<string, unknown>;
  origin?: string;
}

export interface Checkpoint {
  tensors: Map<string, Tensor>;
  extras: Extras;
}

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

const PREFIX = 8; // The size of the header stands in these first bytes.

// A property may be an integer that a double would round.
function parseExtras(text: string): Extras {
  const parseNumber = (digits: string) => (isSafeNumber(digits) ? Number(digits) : BigInt(digits));
  return parse(text, null, parseNumber) as Extras;
}

function damaged(cause: string): Error {
  return new Error(
    `the checkpoint is damaged, or is no safetensors file: ${cause}. Copy it again, or save it ` +
      'from Python under a name that ends in .safetensors.',
  );
}

function isSizes(value: unknown): boolean {
  return Array.isArray(value) && value.every((size) => Number.isSafeInteger(size) && size >= 0);
}

function readHeader(bytes: Uint8Array): [[string, Entry][], Extras, Uint8Array] {
  try {
    const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
    const end = PREFIX + Number(view.getBigUint64(0, true));
    const text = new TextDecoder().decode(bytes.subarray(PREFIX, end));
    const { __metadata__, ...entries } = JSON.parse(text);
    const extras = { ...parseExtras(__metadata__?.onnxgrad ?? '{}') };
    return [Object.entries<Entry>(entries), extras, bytes.subarray(end)];
  } catch {
    throw damaged('its header cannot be read');
  }
}

export function readCheckpoint(bytes: Uint8Array): Checkpoint {
  const [entries, extras, data] = readHeader(bytes);
  for (const [name, entry] of entries) {
    if (!isSizes(entry?.shape) || !isSizes(entry.data_offsets)) {
      throw damaged(`'${name}' lacks a valid shape or data_offsets`);
    }
  }
  entries.sort(([, { data_offsets: a }], [, { data_offsets: b }]) => a[0] - b[0] || a[1] - b[1]);
  const tensors = new Map<string, Tensor>();
  let next = 0;
  for (const [name, { dtype, shape, data_offsets }] of entries) {
    const known = Object.entries(TYPES).find(([, [code]]) => code === dtype);
    const type = storedType(known?.[0] ?? dtype, name);
    const [start, end] = data_offsets;
    if (start !== next || end - start !== countOf(shape) * elementSize(type) || end > data.length) {
      throw damaged(`the data of '${name}' is cut off or misplaced`);
    }
    tensors.set(name, makeTensor(type, shape, data.subarray(start, end)));
    next = end;
  }
  if (next !== data.length) throw damaged('it goes on after its last tensor');
  const { optimizer } = extras;
  if (optimizer) {
    const names = Object.values(optimizer.state ?? {}).flat();
    const rate = Number.parseFloat(optimizer.learning_rate?.float);
    if (!isSizes([optimizer.step]) || !Number.isFinite(rate) || !names.every((n) => tensors.has(n)))
      throw damaged("its optimizer's record is invalid, or names a missing tensor");
  }
  return { tensors, extras };
}

export function writeCheckpoint({ tensors, extras }: Checkpoint): Uint8Array<ArrayBuffer> {
  // Wider types come first, which aligns each tensor to its element size.
  const sorted = [...tensors].sort(([, a], [, b]) => elementSize(b.type) - elementSize(a.type));
  let size = 0;
  const entries = sorted.map(([name, tensor]): [string, Entry] => {
    const start = size;
    size += bytesOf(tensor).length;
    const dtype = TYPES[storedType(tensor.type, name)][0];
    return [name, { dtype, shape: [...tensor.dims], data_offsets: [start, size] }];
  });
  const header = new TextEncoder().encode(
    JSON.stringify({
      __metadata__: { onnxgrad: stringify(extras) },
      ...Object.fromEntries(entries),
    }),
  );
  let offset = PREFIX + Math.ceil(header.length / PREFIX) * PREFIX;
  const file = new Uint8Array(offset + size).fill(' '.charCodeAt(0), PREFIX, offset);
  new DataView(file.buffer).setBigUint64(0, BigInt(offset - PREFIX), true);
  file.set(header, PREFIX);
  for (const [, tensor] of sorted) {
    file.set(bytesOf(tensor), offset);
    offset += bytesOf(tensor).length;
  }
  return file;
}
