// Checks an app's feeds against a model's inputs, as train/ports.cc does.

import type { Tensor } from 'onnxruntime-web';
import { type Model, type Port, withRole } from './manifest.js';
import { describe, fits } from './tensors.js';

export type Feeds = Readonly<Record<string, Tensor>>;

interface NamedSize {
  port: Port;
  axis: number;
  size: number;
}

export function dataInputs(model: Model): Port[] {
  return withRole(model.inputs, 'input', 'loss_input');
}

// The runtime does not compare dims of one name, and would broadcast one target over a batch. But
// exporters also give one name to a height and a width, or to the lengths of two texts.
function mayGoTogether(earlier: NamedSize, later: NamedSize): boolean {
  if (earlier.size === later.size) return true;
  if (later.port.role === 'loss_input') return false;
  return earlier.port === later.port || [earlier, later].every((n) => n.axis > 0 && n.size !== 1);
}

/** The feeds that `model` takes. It passes over those that only `training` needs. */
export function checkedFeeds(feeds: Feeds, model: Model, training: Model): Feeds {
  const ports = dataInputs(model);
  const refuse = (cause: string): Error => {
    const wanted = ports.map((port) => `${port.name}: ${describe(port)}`).join(', ');
    return new TypeError(`${cause}. Pass Tensors as { ${wanted} }.`);
  };
  const given = new Map(Object.entries(feeds ?? {}));
  const known = dataInputs(training).map((port) => port.name);
  for (const name of given.keys()) {
    if (!known.includes(name)) throw refuse(`the model has no input '${name}'`);
  }
  const checked: Record<string, Tensor> = {};
  const sizes = new Map<string, NamedSize[]>();
  for (const port of ports) {
    const tensor = given.get(port.name);
    if (tensor === undefined && port.optional) continue;
    if (tensor === undefined) throw refuse(`the input '${port.name}' is missing`);
    if (!tensor?.dims) throw refuse(`the input '${port.name}' is no Tensor`);
    const misfit = `the input '${port.name}' is ${describe(tensor)}`;
    if (!fits(tensor, port)) throw refuse(misfit);
    port.shape?.forEach((dim, axis) => {
      if (typeof dim !== 'string') return;
      const named = { port, axis, size: tensor.dims[axis] as number };
      const earlier = sizes.get(dim) ?? [];
      if (earlier[0] && !earlier.some((other) => mayGoTogether(other, named))) {
        throw refuse(`${misfit}, while '${earlier[0].port.name}' has ${dim} = ${earlier[0].size}`);
      }
      sizes.set(dim, [...earlier, named]);
    });
    checked[port.name] = tensor;
  }
  return checked;
}
