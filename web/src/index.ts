export { Tensor } from 'onnxruntime-web';
export type { ReadFile, SessionOptions, Source } from './artifacts.js';
export type { Feeds } from './feeds.js';
export type { Schedule } from './schedule.js';
export { type CreateOptions, type Results, TrainingSession } from './session.js';
