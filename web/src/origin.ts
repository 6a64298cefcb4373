// What trained tensors belong to: the fingerprints of the frozen weights, and the scale of adapters.

import { PbfReader } from 'pbf';

interface Origin {
  frozen?: Record<string, string>;
  lora_scale?: number;
}

// Field numbers in onnx.proto, of ModelProto and of StringStringEntryProto.
const METADATA_PROPS = 14;
const KEY = 1;
const VALUE = 2;

/** onnxruntime-web does not give a model's metadata, so this reads it from the file. */
export function originOf(model: Uint8Array): string {
  let origin = '';
  const reader = new PbfReader(model);
  reader.readFields((field) => {
    if (field !== METADATA_PROPS) return;
    const entry: string[] = [];
    reader.readMessage((part) => {
      entry[part] = reader.readString();
    }, null);
    if (entry[KEY] === 'onnxgrad.origin') origin = entry[VALUE] ?? '';
  }, null);
  return origin;
}

/** Says why tensors of one origin do not suit a model of the other, if they do not. */
export function originMisfit(checkpoint: string, model: string): string | undefined {
  const trained: Origin = JSON.parse(checkpoint || '{}');
  const own: Origin = JSON.parse(model || '{}');
  if (trained.lora_scale && own.lora_scale && trained.lora_scale !== own.lora_scale) {
    return (
      `its adapters were trained with alpha / rank = ${trained.lora_scale}, but the model has ` +
      `${own.lora_scale}`
    );
  }
  // Version 0.2 stored only the first half of a fingerprint.
  const changed = Object.entries(own.frozen ?? {}).find(([name, fingerprint]) => {
    const other = trained.frozen?.[name] ?? fingerprint;
    return !other.startsWith(fingerprint) && !fingerprint.startsWith(other);
  });
  return changed && `it was trained on another base model, with other values for '${changed[0]}'`;
}
