// Drawings, and how they are painted for people and for the network.

export const SIDE = 32; // This and CLASSES are also in make_artifacts.py.
export const CLASSES = 6;

/** Strokes of points, whose coordinates lie between 0 and 1. */
export type Drawing = [number, number][][];
type Context = CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D;

export function isDrawing(value: unknown): value is Drawing {
  const isStroke = (stroke: unknown): boolean =>
    Array.isArray(stroke) && stroke.every(Array.isArray);
  return Array.isArray(value) && value.every(isStroke);
}

/** `place` maps the drawing to a square from 0 to 1, and `width` is a share of its side. */
export function paint(context: Context, drawing: Drawing, width: number, place: DOMMatrix): void {
  const side = context.canvas.width;
  context.clearRect(0, 0, side, side);
  context.lineWidth = width * side;
  context.lineCap = context.lineJoin = 'round';
  context.beginPath();
  for (const stroke of drawing) {
    stroke.forEach(([x, y], index) => {
      const point = place.transformPoint({ x, y });
      if (index === 0) context.moveTo(point.x * side - 0.01, point.y * side); // A dot has a length.
      context.lineTo(point.x * side, point.y * side);
    });
  }
  context.stroke();
}

/** Centres the drawing and makes it fill the square, after it has been distorted by `shake`. */
export function fitted(drawing: Drawing, shake = 0): DOMMatrix {
  const noise = (): number => shake * (2 * Math.random() - 1);
  const slant = new DOMMatrix([1 + noise(), noise(), noise(), 1 + noise(), 0, 0]);
  const points = drawing.flat().map(([x, y]) => slant.transformPoint({ x, y }));
  const extent = (axis: 'x' | 'y'): { middle: number; size: number } => {
    const low = points.reduce((least, point) => Math.min(least, point[axis]), Infinity);
    const high = points.reduce((most, point) => Math.max(most, point[axis]), -Infinity);
    return { middle: (low + high) / 2, size: high - low };
  };
  const [x, y] = [extent('x'), extent('y')];
  return new DOMMatrix()
    .translate(0.5 + noise() / 5, 0.5 + noise() / 5)
    .scale((0.75 + noise() / 3) / Math.max(x.size, y.size, 0.05))
    .translate(-x.middle, -y.middle)
    .multiply(slant);
}
