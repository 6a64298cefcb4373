// The training loop: it feeds each model by the roles of its inputs, and keeps what comes out.

import { Tensor } from 'onnxruntime-web';
import {
  Artifacts,
  asBytes,
  type Bytes,
  failure,
  MOST_SKIPPED_STEPS,
  runtimeQueue,
  type SessionOptions,
  type Source,
} from './artifacts.js';
import { exportModel } from './export.js';
import { checkedFeeds, dataInputs, type Feeds } from './feeds.js';
import { type ByParameter, Gradients } from './gradients.js';
import { ADOPT, type Model, type Port, withRole } from './manifest.js';
import { Queue } from './queue.js';
import type { OpenModel } from './runtime.js';
import {
  checkedNumber,
  constantRate,
  type RateAt,
  type Schedule,
  scheduledRate,
} from './schedule.js';
import { State } from './state.js';
import {
  bytesOf,
  describe,
  jointNorm,
  makeTensor,
  type StoredType,
  storedType,
} from './tensors.js';

export type Results = Record<string, Tensor>;
export type CreateOptions = Source &
  SessionOptions & {
    /** A safetensors checkpoint to go on from. The default is the set's own. */
    checkpoint?: Bytes;
  };

type Sessions = Map<Model | 'weigher', OpenModel>;

const RESULT_ROLES = ['loss', 'output', 'input_gradient'];
const IF_MISSING = {
  optimizer: 'Generate them again without --optimizer none.',
  eval: `Rewrite them: ${ADOPT}`,
  prediction: `Rewrite them: ${ADOPT}`,
};

/** Calls take effect in the order in which they are made, awaited or not. */
export class TrainingSession {
  /** The norm of the gradients in the last optimizer step. */
  gradientNorm: number | undefined;
  readonly #gradients = new Gradients();
  readonly #queue = new Queue();
  #rateAt: RateAt;
  #skippedInARow = 0;
  #cancellation = new AbortController();
  #isReleased = false;

  private constructor(
    private readonly artifacts: Artifacts,
    private readonly sessions: Sessions,
    private readonly state: State,
  ) {
    this.#rateAt = constantRate(state.firstRate);
  }

  static async create(
    options: CreateOptions,
    sessionOptions: SessionOptions = {},
  ): Promise<TrainingSession> {
    const { url, read, checkpoint, ...inline } = { ...options };
    const source = { url, read } as Source;
    const artifacts = await Artifacts.find(source, { ...inline, ...sessionOptions });
    const { models } = artifacts.manifest;
    const bytes =
      checkpoint === undefined
        ? await artifacts.readCheckpoint()
        : asBytes(checkpoint, 'the checkpoint');
    for (const port of withRole(models.training.inputs, 'parameter', 'statistic')) {
      storedType(port.dtype, port.name);
    }
    const sessions: Sessions = new Map();
    try {
      const data = artifacts.readExternalData();
      for (const model of [
        models.training,
        artifacts.features && models.features,
        models.optimizer,
      ]) {
        if (model) sessions.set(model, await artifacts.open(model, data));
      }
      const weigher = await artifacts.openWeigher();
      if (weigher) sessions.set('weigher', weigher);
      return new TrainingSession(artifacts, sessions, new State(bytes, models, artifacts.origin));
    } catch (error) {
      await releaseAll(sessions);
      throw error;
    }
  }

  /** The names of the feeds of a train or eval step. */
  get trainingInputNames(): string[] {
    return dataInputs(this.#training).map((port) => port.name);
  }

  get trainingOutputNames(): string[] {
    return withRole(this.#training.outputs, ...RESULT_ROLES).map((port) => port.name);
  }

  /** Gives the loss and the additional outputs. Gradients add up until `lazyResetGrad`. */
  runTrainStep(feeds: Feeds): Promise<Results> {
    return this.#step(async (signal) => {
      const data = checkedFeeds(feeds, this.#training, this.#training);
      const { noiseInput } = this.artifacts;
      const noise = noiseInput ? { [noiseInput]: this.state.noiseKey } : {};
      const outputs = await this.#run(this.#training, {
        ...(await this.#withFeatures('training', data)),
        ...noise,
      });
      const weight = await this.#weigh(data);
      signal.throwIfAborted();
      const gradients: ByParameter = new Map();
      for (const { name, of = '' } of withRole(this.#training.outputs, 'gradient')) {
        gradients.set(of, outputs[name] as Tensor);
      }
      this.#gradients.addBatch(gradients, weight);
      const statistics = withRole(this.#training.outputs, 'next_statistic');
      const norm = jointNorm(statistics.map(({ name }) => outputs[name] as Tensor));
      if (Number.isFinite(norm)) this.#keep(statistics, outputs);
      if (noiseInput) this.state.countDraw();
      return resultsOf(this.#training, outputs);
    });
  }

  runEvalStep(feeds: Feeds): Promise<Results> {
    return this.#infer('eval', feeds);
  }

  /** The model's own outputs in inference mode. It needs no labels. */
  predict(feeds: Feeds): Promise<Results> {
    return this.#infer('prediction', feeds);
  }

  /**
   * Updates the parameters with `gradScale` times the gradients: 1 / n after n train steps gives
   * the update of one large batch. The gradients stay: see `lazyResetGrad`. Gradients that are not
   * finite change nothing, and ten such steps in a row are an error.
   */
  runOptimizerStep({ gradScale = 1 } = {}): Promise<void> {
    const rateAt = this.#rateAt;
    return this.#step(async () => {
      const model = this.#model('optimizer');
      const scale = checkedNumber('gradScale', gradScale);
      const feeds = this.#gradients.take(withRole(model.inputs, 'gradient'), scale);
      const [normOutput] = withRole(model.outputs, 'gradient_norm');
      // A model that gives the norm skips a bad step by itself.
      let norm = normOutput ? 0 : jointNorm(Object.values(feeds));
      for (const { name } of withRole(model.inputs, 'learning_rate')) {
        feeds[name] = new Tensor('float32', [rateAt(this.state.step)], []);
      }
      for (const { name } of withRole(model.inputs, 'step')) {
        feeds[name] = new Tensor('int64', [BigInt(this.state.step + 1)], []);
      }
      if (Number.isFinite(norm)) {
        const outputs = await this.#run(model, feeds);
        this.#keep(withRole(model.outputs, 'next_parameter', 'next_optimizer_state'), outputs);
        if (normOutput) norm = Number(outputs[normOutput.name]?.data[0]);
      }
      this.gradientNorm = norm;
      this.#countStep(Number.isFinite(norm));
    });
  }

  /** Makes the next train step overwrite the gradients, rather than add to them. */
  lazyResetGrad(): Promise<void> {
    return this.#inTurn(() => this.#gradients.reset());
  }

  /**
   * The steps that were called so far, and have not finished, fail with an AbortError and change
   * nothing. An optimizer step that has begun finishes.
   */
  cancel(): void {
    this.#cancellation.abort();
    this.#cancellation = new AbortController();
  }

  /** The default is the checkpoint's rate, or else 0.001. It ends a schedule. */
  setLearningRate(rate: number): void {
    this.#rateAt = constantRate(rate);
  }

  /** From now on the rate follows the count of optimizer steps, which checkpoints keep. */
  setSchedule(schedule: Schedule): void {
    this.#rateAt = scheduledRate(schedule);
  }

  getLearningRate(): number {
    return this.#rateAt(this.state.step);
  }

  /** Noise and Dropout follow from this seed, which starts as 0, and from the count of train steps. */
  setSeed(seed: number | bigint): Promise<void> {
    return this.#inTurn(() => this.state.setSeed(BigInt(seed)));
  }

  /** The bytes for the results of the model's frozen part, by default 64 MiB. It forgets them. */
  setCacheLimit(bytes?: number): Promise<void> {
    return this.#inTurn(() => this.artifacts.features?.setLimit(bytes));
  }

  /** For how many examples the features model has run. Zero if the session uses none. */
  countComputedFeatures(): Promise<number> {
    return this.#inTurn(() => this.artifacts.features?.computed ?? 0);
  }

  /** The number of elements. Without `trainableOnly`, running statistics count too. */
  getParametersSize(trainableOnly = true): Promise<number> {
    return this.#inTurn(() => this.#sizeOf(this.#parameters(trainableOnly)));
  }

  /** A flat copy of the parameters, in the order of the training model's inputs. */
  getContiguousParameters(trainableOnly = true): Promise<Tensor> {
    return this.#inTurn(() => {
      const ports = this.#parameters(trainableOnly);
      const flat = makeTensor(commonType(ports), [this.#sizeOf(ports)]);
      let offset = 0;
      for (const part of ports.map((port) => bytesOf(this.state.get(port)))) {
        bytesOf(flat).set(part, offset);
        offset += part.length;
      }
      return flat;
    });
  }

  /** The reverse of `getContiguousParameters`, from the bytes of its data. */
  loadParametersBuffer(buffer: Bytes, trainableOnly = true): Promise<void> {
    return this.#inTurn(() => {
      const bytes = asBytes(buffer, 'the buffer');
      const ports = this.#parameters(trainableOnly);
      const type = commonType(ports);
      const parts = ports.map((port) => bytesOf(this.state.get(port)));
      const size = parts.reduce((total, part) => total + part.length, 0);
      if (bytes.length !== size) {
        throw new Error(
          `the buffer must have ${size} bytes of ${type}, but it has ${bytes.length}. Use the ` +
            'artifacts and the trainableOnly that it was made with.',
        );
      }
      let offset = 0;
      for (const part of parts) {
        part.set(bytes.subarray(offset, offset + part.length));
        offset += part.length;
      }
    });
  }

  /** The bytes of a safetensors checkpoint, from which `create` and Python go on. */
  saveCheckpoint({ optimizerState = true } = {}): Promise<Uint8Array<ArrayBuffer>> {
    const rateAt = this.#rateAt;
    return this.#inTurn(() => this.state.save(rateAt(this.state.step), optimizerState));
  }

  /** The tuned model: the bytes of `model.onnx`, and of its data file if it has one. */
  exportModel(): Promise<Record<string, Uint8Array<ArrayBuffer>>> {
    return this.#inTurn(() => exportModel(this.artifacts, this.state));
  }

  release(): Promise<void> {
    return this.#queue.run(() => {
      this.#isReleased = true;
      this.state.tensors.clear();
      this.artifacts.features?.setLimit(0);
      this.#gradients.reset();
      return releaseAll(this.sessions);
    });
  }

  get #training(): Model {
    return this.artifacts.manifest.models.training;
  }

  #model(kind: keyof typeof IF_MISSING): Model {
    const model = this.artifacts.manifest.models[kind];
    if (!model) throw new Error(`these artifacts have no ${kind} model. ${IF_MISSING[kind]}`);
    return model;
  }

  #inTurn<T>(task: () => T | Promise<T>): Promise<T> {
    return this.#queue.run(() => {
      if (this.#isReleased) throw new Error('this session was released. Create another.');
      return task();
    });
  }

  /** A task that `cancel` keeps from beginning. */
  #step<T>(task: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const { signal } = this.#cancellation;
    return this.#inTurn(() => {
      signal.throwIfAborted();
      return task(signal);
    });
  }

  #countStep(wasTaken: boolean): void {
    if (wasTaken) this.state.step++;
    this.#skippedInARow = wasTaken ? 0 : this.#skippedInARow + 1;
    if (this.#skippedInARow < MOST_SKIPPED_STEPS) return;
    throw new Error(
      `the gradients of the last ${this.#skippedInARow} steps were not finite, so those changed ` +
        'nothing. Check the data for NaN, and for labels or tokens out of range; or go on from ' +
        'an earlier checkpoint with a lower learning rate.',
    );
  }

  #infer(kind: 'eval' | 'prediction', feeds: Feeds): Promise<Results> {
    return this.#step(async (signal) => {
      const model = this.#model(kind);
      const data = checkedFeeds(feeds, model, this.#training);
      const outputs = await this.#run(model, await this.#withFeatures(kind, data));
      signal.throwIfAborted();
      return resultsOf(model, outputs);
    });
  }

  async #withFeatures(kind: string, data: Feeds): Promise<Feeds> {
    const { features, manifest } = this.artifacts;
    const compute = (inputs: Feeds) => this.#run(manifest.models.features as Model, inputs);
    return { ...data, ...(await features?.supply(kind, data, compute)) };
  }

  /** The batch's weight among accumulated ones, such as its number of labels. */
  async #weigh(data: Feeds): Promise<number> {
    const weigher = this.sessions.get('weigher');
    if (!weigher) return 1;
    const feeds = dataInputs(this.#training).map(({ name }, i) => [`input${i}`, data[name]]);
    const { output } = await runtimeQueue.run(() => weigher.run(Object.fromEntries(feeds)));
    return Number(output?.data[0]);
  }

  /** Gives all of the model's outputs, and changes no state. */
  async #run(model: Model, given: Feeds): Promise<Results> {
    // Only those who evaluate or predict pay for that session.
    const session = this.sessions.get(model) ?? (await this.artifacts.open(model));
    this.sessions.set(model, session);
    const feeds = { ...given };
    for (const port of withRole(model.inputs, 'parameter', 'statistic', 'optimizer_state')) {
      feeds[port.name] = this.state.get(port);
    }
    return runtimeQueue
      .run(() => session.run(feeds))
      .catch((cause: unknown) => {
        const data = dataInputs(model).flatMap(({ name }) =>
          given[name] ? [`${name}: ${describe(given[name])}`] : [],
        );
        throw failure(
          `${model.file} failed on { ${data.join(', ')} }`,
          cause,
          "Check that the inputs' sizes agree, and that labels and tokens are in range.",
        );
      });
  }

  #keep(nextValues: Port[], outputs: Results): void {
    for (const port of nextValues) {
      this.state.tensors.set(State.nameOf(port), outputs[port.name] as Tensor);
    }
  }

  #parameters(trainableOnly: boolean): Port[] {
    return withRole(this.#training.inputs, 'parameter', ...(trainableOnly ? [] : ['statistic']));
  }

  #sizeOf(ports: Port[]): number {
    return ports.reduce((total, port) => total + this.state.get(port).size, 0);
  }
}

function resultsOf(model: Model, outputs: Results): Results {
  const ports = withRole(model.outputs, ...RESULT_ROLES);
  return Object.fromEntries(ports.map(({ name }) => [name, outputs[name] as Tensor]));
}

function commonType(ports: Port[]): StoredType {
  const types = [...new Set(ports.map((port) => port.dtype))];
  if (types.length > 1) {
    throw new Error(`one buffer cannot hold ${types.join(' and ')}. Use saveCheckpoint.`);
  }
  return (types[0] ?? 'float32') as StoredType;
}

async function releaseAll(sessions: Sessions): Promise<void> {
  for (const session of sessions.values()) await runtimeQueue.run(() => session.release());
  sessions.clear();
}
