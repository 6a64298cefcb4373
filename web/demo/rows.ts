// The list of symbols, each with its name and its examples.

import { button, find, setChildren } from './dom.js';
import { type Drawing, fitted, paint } from './drawings.js';
import type { Pad } from './pad.js';
import * as store from './store.js';

const DOUBLE_TAP_MS = 350;

export const defaultName = (row: number): string => `Symbol ${row + 1}`;

export class Rows {
  #lastRemoval = -Infinity;

  constructor(
    private readonly pad: Pad,
    private readonly onEdit: () => void,
  ) {}

  show(symbols: store.Sign[], chances: Map<store.Sign, number>): void {
    const ids = symbols.map(({ id }) => id);
    const rows = setChildren(find('#symbols'), '#symbol', ids, (row, id) => this.#wire(row, id));
    symbols.forEach((symbol, index) => {
      const row = rows[index] as HTMLElement;
      const name = find<HTMLInputElement>('input', row);
      if (name.value !== symbol.name) name.value = symbol.name;
      name.placeholder = defaultName(index);
      button('.add', row).disabled = this.pad.drawing.length === 0;
      find<HTMLMeterElement>('meter', row).value = chances.get(symbol) ?? 0;
      setChildren(find('.examples', row), '#example', [...symbol.examples.keys()], (tile, key) => {
        const drawing = symbol.examples.get(key) as Drawing;
        const context = find<HTMLCanvasElement>('canvas', tile).getContext('2d');
        if (context) paint(context, drawing, 0.06, fitted(drawing));
        tile.onclick = this.#removing(() => store.removeExample(key));
      });
    });
  }

  #wire(row: HTMLElement, id: string): void {
    const name = find<HTMLInputElement>('input', row);
    name.oninput = () => {
      store.rename(id, name.value);
      this.onEdit();
    };
    button('.add', row).onclick = () => {
      store.addExample(id, this.pad.drawing);
      this.pad.clear();
    };
    button('.remove', row).onclick = this.#removing(() => store.removeSymbol(id));
  }

  /** A neighbour slides under the second click of a pair. Not every browser counts taps. */
  #removing(remove: () => void): (event: MouseEvent) => void {
    return ({ detail, timeStamp }) => {
      if (detail > 1 || timeStamp - this.#lastRemoval < DOUBLE_TAP_MS) return;
      this.#lastRemoval = timeStamp;
      remove();
      this.onEdit();
    };
  }
}
