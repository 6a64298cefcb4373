// The page: symbols and their examples, the curves of training, and the guess.

import { proxy, wrap } from 'comlink';
import { CLASSES, type Drawing, fitted, paint } from './drawings.js';
import { Pad } from './pad.js';
import { blank, load, type Saved, save } from './store.js';
import type { Progress, Trainer } from './worker.js';

const ARTIFACTS = new URL('artifacts', location.href).href;

function find<T extends Element = HTMLElement>(selector: string, root: ParentNode = document): T {
  return root.querySelector(selector) as T;
}
const button = (selector: string, root?: ParentNode): HTMLButtonElement => find(selector, root);
const copyOf = (template: string): HTMLElement =>
  find<HTMLTemplateElement>(template).content.firstElementChild?.cloneNode(true) as HTMLElement;
const percent = (share: number): string => `${Math.round(100 * share)}%`;

const worker = new Worker(new URL('./worker.ts', import.meta.url), { type: 'module' });
const trainer = wrap<Trainer>(worker);
const pad = new Pad(find('#pad'), () => {
  showControls();
  showGuess().catch(complain);
});
let state = load();
let isBusy = false;

const nameOf = (label: number): string => state.symbols[label]?.name || `Symbol ${label + 1}`;

function complain(error: unknown): void {
  find('#problem').textContent = error instanceof Error ? error.message : `${error}`;
}

function keep(changes: Partial<Saved> = {}): void {
  state = { ...state, ...changes };
  if (!save(state)) complain('This browser keeps nothing over a reload. Download the checkpoint.');
}

function show(): void {
  const rows = state.symbols.slice(0, state.shown).map(symbolRow);
  find('#symbols').replaceChildren(...rows);
  showCurves(state.curve);
  showControls();
  showGuess().catch(complain);
}

function symbolRow(symbol: Saved['symbols'][number], label: number): HTMLElement {
  const row = copyOf('#symbol');
  const name = find<HTMLInputElement>('input', row);
  name.value = symbol.name;
  name.placeholder = `Symbol ${label + 1}`;
  name.oninput = () => {
    symbol.name = name.value;
    keep();
    showGuess().catch(complain);
  };
  const setExamples = (examples: Drawing[]): void => {
    symbol.examples = examples;
    keep({ isStale: true });
    show();
  };
  button('.add', row).onclick = () => {
    const { drawing } = pad;
    pad.clear();
    setExamples([drawing, ...symbol.examples]);
  };
  for (const drawing of symbol.examples) {
    const example = copyOf('#example');
    const context = find<HTMLCanvasElement>('canvas', example).getContext('2d');
    if (context) paint(context, drawing, 0.06, fitted(drawing));
    example.onclick = () => setExamples(symbol.examples.filter((other) => other !== drawing));
    find('.examples', row).append(example);
  }
  return row;
}

function showControls(): void {
  const canTrain = state.symbols.filter(({ examples }) => examples.length).length >= 2;
  for (const add of document.querySelectorAll<HTMLButtonElement>('.add, #clear')) {
    add.disabled = pad.drawing.length === 0;
  }
  button('#more').hidden = state.shown === CLASSES;
  button('#train').disabled = isBusy || !canTrain;
  button('#download').disabled = isBusy || !state.checkpoint;
  button('#reset').disabled = isBusy;
  let advice = 'Trained. Draw a symbol to try it.';
  if (state.isStale) advice = 'The examples have changed. Train again.';
  if (!state.checkpoint) advice = 'Ready. Three examples of each work well.';
  if (!canTrain) advice = 'Add examples of at least two symbols.';
  find('#advice').textContent = isBusy ? 'Working, on this device…' : advice;
}

function showCurves(curve: Progress[], steps = curve.length): void {
  ['#loss', '#accuracy'].forEach((chart, column) => {
    const values = curve.map((progress) => progress[column] as number);
    const top = Math.max(1, ...values);
    const points = values.map((value, step) => `${step / (steps - 1)},${1 - value / top}`);
    find(`${chart} polyline`).setAttribute('points', points.join(' '));
    const last = values.at(-1);
    const format = column ? percent : (loss: number): string => loss.toFixed(3);
    find(`${chart} output`).textContent = last === undefined ? '–' : format(last);
  });
}

async function showGuess(): Promise<void> {
  const { drawing } = pad;
  const canGuess = state.checkpoint && !isBusy && drawing.length > 0;
  const chances = canGuess ? await trainer.guess(drawing) : [];
  if (drawing !== pad.drawing) return;
  document.querySelectorAll('#symbols meter').forEach((meter, label) => {
    meter.setAttribute('value', `${chances[label] ?? 0}`);
  });
  const best = Math.max(...chances.slice(0, state.shown));
  find('#guess').textContent = canGuess
    ? `${nameOf(chances.indexOf(best))} · ${percent(best)}`
    : '';
}

async function whileBusy(work: () => Promise<void>): Promise<void> {
  isBusy = true;
  complain('');
  showControls();
  await work().catch(complain);
  isBusy = false;
  showControls();
  await showGuess().catch(complain);
}

async function train(): Promise<void> {
  const curve: Progress[] = [];
  const report = proxy((progress: Progress, steps: number) => {
    curve.push(progress);
    showCurves(curve, steps);
  });
  const examples = state.symbols.map((symbol) => symbol.examples);
  const checkpoint = await trainer.train(ARTIFACTS, examples, report);
  const isStale = state.symbols.some((symbol, label) => symbol.examples !== examples[label]);
  keep({ curve, isStale, checkpoint: [...checkpoint] });
}

async function restore(): Promise<void> {
  if (!state.checkpoint) return;
  try {
    await trainer.restore(ARTIFACTS, Uint8Array.from(state.checkpoint));
  } catch (error) {
    state.checkpoint = undefined; // The examples can train another.
    throw error;
  }
}

worker.onerror = () => complain('The worker did not start. Reload the page in a recent browser.');
button('#clear').onclick = () => pad.clear();
button('#train').onclick = () => whileBusy(train);
button('#more').onclick = () => {
  keep({ shown: state.shown + 1 });
  show();
};
button('#reset').onclick = () => {
  if (!confirm('Delete all examples, and what was learned from them?')) return;
  state = blank();
  keep();
  pad.clear();
  show();
};
button('#download').onclick = () => {
  const href = URL.createObjectURL(new Blob([Uint8Array.from(state.checkpoint ?? [])]));
  Object.assign(document.createElement('a'), { href, download: 'symbols.safetensors' }).click();
  URL.revokeObjectURL(href);
};
whileBusy(restore);
show();
