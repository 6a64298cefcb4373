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
import { Gradients } from './gradients.js';
import { ADOPT, type Model, type Port, withRole } from './manifest.js';
import { Queue } from './queue.js';
import type { OpenModel } from './runtime.js';
import { State } from './state.js';
import {
  bytesOf,
  describe,
  fits,
  jointNorm,
  makeTensor,
  type StoredType,
  storedType,
} from './tensors.js';

export type Feeds = Readonly<Record<string, Tensor>>;
export type Results = Record<string, Tensor>;
export type CreateOptions = Source &
  SessionOptions & {
    /** A safetensors checkpoint to go on from. The default is the set's own. */
    checkpoint?: Bytes;
  };

const DATA_ROLES = ['input', 'loss_input'];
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
  #overwritesGradients = true;
  #skippedInARow = 0;
  #isReleased = false;

  private constructor(
    private readonly artifacts: Artifacts,
    private readonly sessions: Map<Model, OpenModel>,
    private readonly state: State,
  ) {}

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
    const sessions = new Map<Model, OpenModel>();
    try {
      const data = artifacts.readExternalData();
      for (const model of [models.training, models.optimizer]) {
        if (model) sessions.set(model, await artifacts.open(model, data));
      }
      return new TrainingSession(artifacts, sessions, new State(bytes, models, artifacts.origin));
    } catch (error) {
      await releaseAll(sessions);
      throw error;
    }
  }

  /** The names of the feeds of a train or eval step. */
  get trainingInputNames(): string[] {
    return withRole(this.#training.inputs, ...DATA_ROLES).map((port) => port.name);
  }

  get trainingOutputNames(): string[] {
    return withRole(this.#training.outputs, ...RESULT_ROLES).map((port) => port.name);
  }

  /** Gives the loss and the additional outputs. Gradients add up until `lazyResetGrad`. */
  runTrainStep(feeds: Feeds): Promise<Results> {
    return this.#inTurn(async () => {
      const results = await this.#run(this.#training, this.#checked(this.#training, feeds));
      this.#overwritesGradients = false;
      return results;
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
   * Updates the parameters. The gradients stay: see `lazyResetGrad`. Gradients that are not finite
   * change nothing, and ten such steps in a row are an error.
   */
  runOptimizerStep(): Promise<void> {
    const { learningRate } = this.state;
    return this.#inTurn(async () => {
      const model = this.#model('optimizer');
      if (this.#overwritesGradients) {
        throw new Error(
          'there are no gradients since the last reset. Call runTrainStep, runOptimizerStep and ' +
            'lazyResetGrad in this order.',
        );
      }
      const feeds: Results = {};
      for (const port of model.inputs) {
        if (port.role === 'gradient') feeds[port.name] = this.#gradients.get(port);
        if (port.role === 'learning_rate') {
          feeds[port.name] = new Tensor('float32', [learningRate], []);
        }
        if (port.role === 'step') {
          feeds[port.name] = new Tensor('int64', [BigInt(this.state.step + 1)], []);
        }
      }
      const skipsByItself = withRole(model.outputs, 'gradient_norm').length > 0;
      if (!skipsByItself) {
        const gradients = withRole(model.inputs, 'gradient').map(
          ({ name }) => feeds[name] as Tensor,
        );
        this.gradientNorm = jointNorm(gradients);
      }
      if (skipsByItself || Number.isFinite(this.gradientNorm)) await this.#run(model, feeds);
      this.#countStep(Number.isFinite(this.gradientNorm));
    });
  }

  /** Makes the next train step overwrite the gradients, rather than add to them. */
  lazyResetGrad(): Promise<void> {
    return this.#inTurn(() => {
      this.#overwritesGradients = true;
    });
  }

  /** The default is the checkpoint's rate, or else 0.001. */
  setLearningRate(rate: number): void {
    if (typeof rate !== 'number' || !Number.isFinite(Math.fround(rate))) {
      throw new TypeError(`the learning rate must be a finite number, not ${typeof rate} ${rate}.`);
    }
    this.state.learningRate = Math.fround(rate);
  }

  getLearningRate(): number {
    return this.state.learningRate;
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
    const { learningRate } = this.state;
    return this.#inTurn(() => this.state.save(learningRate, optimizerState));
  }

  /** The tuned model: the bytes of `model.onnx`, and of its data file if it has one. */
  exportModel(): Promise<Record<string, Uint8Array<ArrayBuffer>>> {
    return this.#inTurn(() => exportModel(this.artifacts, this.state));
  }

  release(): Promise<void> {
    return this.#queue.run(() => {
      this.#isReleased = true;
      this.state.tensors.clear();
      this.#gradients.clear();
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
    return this.#inTurn(() => {
      const model = this.#model(kind);
      return this.#run(model, this.#checked(model, feeds));
    });
  }

  /** The feeds that this model takes. It passes over those that only training needs. */
  #checked(model: Model, feeds: Feeds): Results {
    const ports = withRole(model.inputs, ...DATA_ROLES);
    const refuse = (cause: string): Error => {
      const wanted = ports.map((port) => `${port.name}: ${describe(port)}`).join(', ');
      return new TypeError(`${cause}. Pass Tensors as { ${wanted} }.`);
    };
    const given = new Map(Object.entries(feeds ?? {}));
    for (const name of given.keys()) {
      if (!this.trainingInputNames.includes(name)) throw refuse(`the model has no input '${name}'`);
    }
    const checked: Results = {};
    for (const port of ports) {
      const tensor = given.get(port.name);
      if (tensor === undefined && port.optional) continue;
      if (tensor === undefined) throw refuse(`the input '${port.name}' is missing`);
      if (!tensor?.dims) throw refuse(`the input '${port.name}' is no Tensor`);
      if (!fits(tensor, port)) throw refuse(`the input '${port.name}' is ${describe(tensor)}`);
      checked[port.name] = tensor;
    }
    return checked;
  }

  /** Nothing changes unless the whole model has run. */
  async #run(model: Model, given: Feeds): Promise<Results> {
    // Only those who evaluate or predict pay for that session.
    const session = this.sessions.get(model) ?? (await this.artifacts.open(model));
    this.sessions.set(model, session);
    const feeds = { ...given };
    for (const port of withRole(model.inputs, 'parameter', 'statistic', 'optimizer_state')) {
      feeds[port.name] = this.state.get(port);
    }
    const outputs = await runtimeQueue
      .run(() => session.run(feeds))
      .catch((cause: unknown) => {
        const data = withRole(model.inputs, ...DATA_ROLES).flatMap(({ name }) =>
          given[name] ? [`${name}: ${describe(given[name])}`] : [],
        );
        throw failure(
          `${model.file} failed on { ${data.join(', ')} }`,
          cause,
          "Check that the inputs' sizes agree, and that labels and tokens are in range.",
        );
      });
    const results: Results = {};
    const statistics = withRole(model.outputs, 'next_statistic');
    const keepsStatistics = !Number.isFinite(
      jointNorm(statistics.map(({ name }) => outputs[name] as Tensor)),
    );
    for (const port of model.outputs) {
      if (port.role === 'next_statistic' && keepsStatistics) continue;
      const value = outputs[port.name] as Tensor;
      if (RESULT_ROLES.includes(port.role)) results[port.name] = value;
      if (port.role.startsWith('next_')) this.state.tensors.set(State.nameOf(port), value);
      if (port.role === 'gradient_norm') this.gradientNorm = Number(value.data[0]);
      if (port.role === 'gradient') {
        this.#gradients[this.#overwritesGradients ? 'set' : 'add'](port, value);
      }
    }
    return results;
  }

  #parameters(trainableOnly: boolean): Port[] {
    return withRole(this.#training.inputs, 'parameter', ...(trainableOnly ? [] : ['statistic']));
  }

  #sizeOf(ports: Port[]): number {
    return ports.reduce((total, port) => total + this.state.get(port).size, 0);
  }
}

function commonType(ports: Port[]): StoredType {
  const types = [...new Set(ports.map((port) => port.dtype))];
  if (types.length > 1) {
    throw new Error(`one buffer cannot hold ${types.join(' and ')}. Use saveCheckpoint.`);
  }
  return (types[0] ?? 'float32') as StoredType;
}

async function releaseAll(sessions: Map<Model, OpenModel>): Promise<void> {
  for (const session of sessions.values()) await runtimeQueue.run(() => session.release());
  sessions.clear();
}
