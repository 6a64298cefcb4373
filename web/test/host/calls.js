// Carries out the calls of remote.py on a TrainingSession. Tensors and bytes travel as base64.

import { Tensor, TrainingSession } from 'onnxgrad-web';

const STORAGE = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  bool: Uint8Array,
};
const sessions = [];

function decode(_, value) {
  if (value?.base64 === undefined) return value;
  const bytes = Uint8Array.from(atob(value.base64), (letter) => letter.charCodeAt(0));
  if (!value.type) return bytes;
  return new Tensor(value.type, new STORAGE[value.type](bytes.buffer), value.dims);
}

function encode(_, value) {
  if (!(value instanceof Tensor || value instanceof Uint8Array)) return value;
  const { buffer, byteOffset, byteLength } = value.data ?? value;
  const bytes = new Uint8Array(buffer, byteOffset, byteLength);
  const base64 = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(''));
  return { base64, type: value.type, dims: value.dims };
}

export async function answer(line) {
  const { session, method, values } = JSON.parse(line, decode);
  try {
    const result =
      method === 'create'
        ? sessions.push(await TrainingSession.create(...values)) - 1
        : await sessions[session][method](...values);
    return JSON.stringify({ result }, encode);
  } catch (error) {
    return JSON.stringify({ error: `${error.message ?? error}` });
  }
}
