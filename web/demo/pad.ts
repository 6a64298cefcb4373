// A canvas to draw on with a finger, a pen or a mouse.

import { type Drawing, paint } from './drawings.js';

export class Pad {
  #pointer: number | undefined;

  /** `onChange` follows each finished stroke, and each clearing. */
  constructor(
    private readonly canvas: HTMLCanvasElement,
    public drawing: Drawing,
    private readonly onChange: () => void,
  ) {
    canvas.onpointerdown = (event) => {
      if (this.#pointer !== undefined || event.button !== 0) return;
      this.#pointer = event.pointerId;
      canvas.setPointerCapture(event.pointerId);
      this.drawing.push([]);
      this.#extend(event);
    };
    // Chromium would take a quick stroke for a fling, and swallow the next tap to stop it.
    canvas.addEventListener('touchstart', (event) => event.preventDefault(), { passive: false });
    canvas.onpointermove = (event) => this.#extend(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      if (event.pointerId !== this.#pointer) return;
      this.#pointer = undefined;
      onChange();
    };
    this.#repaint();
  }

  clear(): void {
    this.drawing = [];
    this.#pointer = undefined;
    this.#repaint();
    this.onChange();
  }

  #extend(event: PointerEvent): void {
    if (event.pointerId !== this.#pointer) return;
    const { left, top, width } = this.canvas.getBoundingClientRect();
    const share = (offset: number): number =>
      Math.min(Math.max(Math.round((offset / width) * 1000) / 1000, 0), 1);
    this.drawing.at(-1)?.push([share(event.clientX - left), share(event.clientY - top)]);
    this.#repaint();
  }

  #repaint(): void {
    const context = this.canvas.getContext('2d') as CanvasRenderingContext2D;
    context.strokeStyle = getComputedStyle(this.canvas).color;
    paint(context, this.drawing, 0.03, new DOMMatrix());
    this.canvas.classList.toggle('inked', this.drawing.length > 0);
  }
}
