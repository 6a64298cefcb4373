import { answer } from './calls.js';

let worker;
globalThis.hosts = {
  page: answer,
  worker(line) {
    worker ??= new Worker(new URL('./worker.js', import.meta.url), { type: 'module' });
    worker.postMessage(line);
    return new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => resolve(data);
      worker.onerror = ({ message }) => reject(new Error(message));
    });
  },
};
