// What onnxruntime-web has no call for, and this package takes from a model's bytes.

import { PbfReader, PbfWriter } from 'pbf';

// Field numbers in onnx.proto: of a model, a metadata entry, a graph, a tensor and a value.
const GRAPH = 7;
const METADATA_PROPS = 14;
const KEY = 1;
const VALUE = 2;
const INITIALIZER = 5;
const RESERVED = 3;
const INPUT = 11;
const NAME = 8;
const VALUE_NAME = 1;
const VALUE_TYPE = 2;
const TWO_INT64 = Uint8Array.of(0x0a, 8, 0x08, 7, 0x12, 4, 0x0a, 2, 0x08, 2); // A TypeProto.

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
 * onnxruntime-web cannot override an initializer. This gives a copy of the model in which that
 * int64[2] is an input instead: the initializer becomes a field that parsers skip.
 */
export function withInitializerAsInput(model: Uint8Array, name: string): Uint8Array {
  // Protobuf merges messages that follow each other.
  const writer = new PbfWriter();
  const writeInput = (): void => {
    writer.writeStringField(VALUE_NAME, name);
    writer.writeBytesField(VALUE_TYPE, TWO_INT64);
  };
  writer.writeMessage(GRAPH, () => writer.writeMessage(INPUT, writeInput, null), null);
  const input = writer.finish();
  const copy = new Uint8Array(model.length + input.length);
  copy.set(model);
  copy.set(input, model.length);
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
