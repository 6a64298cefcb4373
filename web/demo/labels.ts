// Puts the symbols' names into an ONNX model.

import { PbfWriter } from 'pbf';

// Field numbers in onnx.proto, of ModelProto and of StringStringEntryProto.
const METADATA_PROPS = 14;
const KEY = 1;
const VALUE = 2;

/** Protobuf lets a field be appended to a finished message. */
export function withLabels(model: Uint8Array<ArrayBuffer>, labels: (string | null)[]): Blob {
  const writer = new PbfWriter();
  const writeEntry = (): void => {
    writer.writeStringField(KEY, 'labels');
    writer.writeStringField(VALUE, JSON.stringify(labels));
  };
  writer.writeMessage(METADATA_PROPS, writeEntry, null);
  return new Blob([model, Uint8Array.from(writer.finish())]);
}
