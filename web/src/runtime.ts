// Opens and runs a model on the build of onnxruntime-web that is right for its providers.

import { InferenceSession, Tensor } from 'onnxruntime-web';

export type Values = Record<string, Tensor>;

export interface OpenModel {
  run(feeds: Values): Promise<Values>;
  release(): Promise<void>;
}

/** Each build has a class Tensor of its own. The copies share the data. */
function asTensorsOf(type: typeof Tensor, values: Values): Values {
  return Object.fromEntries(
    Object.entries(values).map(([name, { type: element, data, dims }]) => [
      name,
      new type(element, data, dims),
    ]),
  );
}

export async function openModel(
  bytes: Uint8Array,
  options: InferenceSession.SessionOptions,
): Promise<OpenModel> {
  const providers = (options.executionProviders ?? []).map((provider) =>
    typeof provider === 'string' ? provider : provider.name,
  );
  if (!providers.includes('webgpu')) return InferenceSession.create(bytes, options);
  // The default build has older WebGPU kernels, which give wrong results for transformers.
  const build = await import('onnxruntime-web/webgpu');
  build.env.wasm.numThreads = 1; // A thread would run the app's whole bundle.
  const session = await build.InferenceSession.create(bytes, options);
  return {
    run: async (feeds) => asTensorsOf(Tensor, await session.run(asTensorsOf(build.Tensor, feeds))),
    release: () => session.release(),
  };
}
