import { answer } from './calls.js';

self.onmessage = async ({ data }) => self.postMessage(await answer(data));
