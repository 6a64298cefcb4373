// The user's work. Each name, each example and the model has a key of its own, and an edit writes
// only its own keys, so no tab can overwrite what another has added.

import { type Drawing, isDrawing } from './drawings.js';
import { formerEntries } from './former.js';
import { attempt, type Entries, Shelf } from './shelf.js';
import type { Progress } from './worker.js';

export interface Sign {
  id: string;
  name: string;
  /** By their keys, the newest first. */
  examples: Map<string, Drawing>;
}

export interface Model {
  id: string;
  checkpoint: number[];
  curve: Progress[];
  /** For each class, the keys of the examples that it was trained on. */
  classes: string[][];
}

const FEWEST_ROWS = 2;
const UNDO_DEPTH = 50;

// The keys are `model`, `symbol/ID/name` and `symbol/ID/example/ID`.
const shared = new Shelf('localStorage', 'onnxgrad-demo-2/');
const thisTab = new Shelf('sessionStorage', 'onnxgrad-demo-2/');
/** The empty rows that fill up the list. They are stored once they are edited. */
let blankIds: string[] = [];
let lastTime = 0;

/** Unique among tabs, and sorted by age. */
export function newId(): string {
  lastTime = Math.max(Date.now(), lastTime + 1);
  return `${lastTime}-${Math.random().toString(36).slice(2, 8)}`;
}

export const isSaved = (): boolean => shared.isSaved;

export function symbols(): Sign[] {
  const found = new Map<string, Sign>();
  const blank = (id: string): Sign => ({ id, name: '', examples: new Map() });
  for (const [key, value] of shared.entries('symbol/').reverse()) {
    const id = key.split('/')[1] as string;
    const symbol = found.get(id) ?? blank(id);
    found.set(id, symbol);
    if (typeof value === 'string') symbol.name = value;
    if (isDrawing(value)) symbol.examples.set(key, value);
  }
  blankIds = blankIds.filter((id) => !found.has(id));
  while (found.size < FEWEST_ROWS) {
    const id = blankIds.find((unused) => !found.has(unused)) ?? newId();
    if (!blankIds.includes(id)) blankIds.push(id);
    found.set(id, blank(id));
  }
  return [...found.values()].sort((a, b) => (a.id < b.id ? -1 : 1));
}

export function model(): Model | undefined {
  const stored = shared.get('model') as Model | undefined;
  const lists = [stored?.checkpoint, stored?.curve, stored?.classes];
  return lists.every(Array.isArray) ? stored : undefined;
}

export const setModel = (trained: Model): void => shared.set('model', trained);
export const rename = (id: string, name: string): void => shared.set(`symbol/${id}/name`, name);

function keepRows(): void {
  const ids = symbols().map(({ id }) => id);
  addMissing(ids.map((id) => [`symbol/${id}/name`, '']));
}

export function addSymbol(): void {
  keepRows();
  rename(newId(), '');
}

export function addExample(id: string, drawing: Drawing): void {
  keepRows();
  shared.set(`symbol/${id}/example/${newId()}`, drawing);
}

export function sketch(): Drawing {
  const stored = thisTab.get('sketch');
  return isDrawing(stored) ? stored : [];
}

export const setSketch = (drawing: Drawing): void => thisTab.set('sketch', drawing);

const removals = (): Entries[] => (thisTab.get('removals') ?? []) as Entries[];
export const canUndo = (): boolean => removals().length > 0;

function remove(start: string): void {
  const entries = shared.entries(start);
  if (entries.length === 0) return;
  thisTab.set('removals', [...removals(), entries].slice(-UNDO_DEPTH));
  for (const [key] of entries) shared.set(key, undefined);
}

export const removeExample = (key: string): void => remove(key);
export const removeSymbol = (id: string): void => remove(`symbol/${id}/`);
export const removeAll = (): void => remove('');

/** Takes back this tab's last removal. */
export function undo(): void {
  addMissing(removals().at(-1) ?? []);
  thisTab.set('removals', removals().slice(0, -1));
}

/** What is there already is newer, and stays. */
function addMissing(entries: Entries): void {
  for (const [key, value] of entries) if (!shared.get(key)) shared.set(key, value);
}

/** Moves in what version 0.2 kept under one key, which a tab of that version may write again. */
export function adoptFormerWork(): void {
  const former = new Shelf('localStorage', 'onnxgrad-demo-');
  const entries = attempt(() => formerEntries(former.get('1')));
  if (!entries) return;
  addMissing(entries);
  if (shared.isSaved) former.set('1', undefined);
}
