// Translates what version 0.2 of the page stored.

import type { Drawing } from './drawings.js';
import type { Entries } from './shelf.js';
import type { Model } from './store.js';

interface Former extends Pick<Model, 'curve'> {
  symbols: { name: string; examples: Drawing[] }[];
  checkpoint?: number[];
  isStale?: boolean;
}

/** The keys follow from the content, so that two tabs that do this agree. It throws on damage. */
export function formerEntries(stored: unknown): Entries {
  const { symbols, curve, checkpoint, isStale } = stored as Former;
  const entries: Entries = [];
  const classes = symbols.map(({ name, examples }, label) => {
    if (name || examples.length) entries.push([`symbol/0${label}/name`, name]);
    return examples.toReversed().map((drawing, age) => {
      const key = `symbol/0${label}/example/${`${age}`.padStart(6, '0')}-${drawing[0]?.[0]}.`;
      entries.push([key, drawing]);
      return key;
    });
  });
  if (isStale) classes[0]?.push('an example that is gone');
  if (checkpoint) entries.push(['model', { id: 'former', checkpoint, curve, classes }]);
  return entries;
}
