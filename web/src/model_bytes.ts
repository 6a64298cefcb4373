// What onnxruntime-web has no call for, and this package takes from a model's bytes.

import { PbfReader } from 'pbf';

// Field numbers in onnx.proto: of ModelProto, StringStringEntryProto, GraphProto and TensorProto.
const GRAPH = 7;
const METADATA_PROPS = 14;
const KEY = 1;
const VALUE = 2;
const INITIALIZER = 5;
const RESERVED = 3;
const NAME = 8;

export function metadataOf(model: Uint8Array): Map<string, string> {
  const metadata = new Map<string, string>();
  const reader = new PbfReader(model);
  reader.readFields((field) => {
    if (field !== METADATA_PROPS) return;
    const entry: string[] = [];
    reader.readMessage((part) => {
      entry[part] = reader.readString();
    }, null);
    metadata.set(entry[KEY] ?? '', entry[VALUE] ?? '');
  }, null);
  return metadata;
}

/**
 * onnxruntime-web cannot override an initializer. This gives a copy of the model in which the
 * initializer is a field that parsers skip, so that the input of its name must be fed.
 */
export function withoutInitializer(model: Uint8Array, name: string): Uint8Array {
  const copy = new Uint8Array(model);
  const reader = new PbfReader(model);
  const readGraphField = (field: number): void => {
    if (field !== INITIALIZER) return;
    const tagPosition = reader.pos - 1;
    reader.readMessage((part) => {
      if (part !== NAME || reader.readString() !== name) return;
      copy[tagPosition] = (RESERVED << 3) | 2;
    }, null);
  };
  reader.readFields((field) => field === GRAPH && reader.readMessage(readGraphField, null), null);
  return copy;
}
