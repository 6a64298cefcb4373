export { Tensor } from 'onnxruntime-web';
export type { ReadFile, SessionOptions, Source } from './artifacts.js';
export { type CreateOptions, type Feeds, type Results, TrainingSession } from './session.js';
