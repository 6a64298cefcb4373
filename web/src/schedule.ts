// The learning rate for each count of optimizer steps, as in train/optimizer.cc.

export interface Schedule {
  decay: 'linear' | 'cosine';
  /** The rate rises from 0 to `learningRate` in `warmupSteps`, and falls to 0 at `totalSteps`. */
  learningRate: number;
  warmupSteps?: number;
  totalSteps: number;
}

export type RateAt = (step: number) => number;

export function checkedNumber(name: string, value: number): number {
  if (typeof value === 'number' && Number.isFinite(Math.fround(value))) return value;
  throw new TypeError(`${name} must be a finite number, not ${typeof value} ${value}.`);
}

export function constantRate(learningRate: number): RateAt {
  const rate = Math.fround(checkedNumber('the learning rate', learningRate));
  return () => rate;
}

export function scheduledRate({
  decay,
  learningRate,
  warmupSteps = 0,
  totalSteps,
}: Schedule): RateAt {
  if (decay !== 'linear' && decay !== 'cosine') {
    throw new TypeError(`decay must be 'linear' or 'cosine', not ${decay}.`);
  }
  checkedNumber('learningRate', learningRate);
  if (
    checkedNumber('warmupSteps', warmupSteps) < 0 ||
    checkedNumber('totalSteps', totalSteps) < 0
  ) {
    throw new RangeError('warmupSteps and totalSteps cannot be negative.');
  }
  return (step) => {
    const left = Math.max(0, totalSteps - step) / Math.max(1, totalSteps - warmupSteps);
    const falling = decay === 'linear' ? left : (1 - Math.cos(Math.PI * left)) / 2;
    return Math.fround(learningRate * (step < warmupSteps ? step / warmupSteps : falling));
  };
}
