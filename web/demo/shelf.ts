// The browser's storage, as JSON under a prefix. What it refuses stays in memory until it has room.

export type Entries = [key: string, value: unknown][];

export class Shelf {
  /** `undefined` stands for a deletion. */
  readonly #unsaved = new Map<string, unknown>();

  /** The storage goes by name, since a browser that forbids it throws on the first access. */
  constructor(
    private readonly storage: 'localStorage' | 'sessionStorage',
    private readonly prefix: string,
  ) {}

  get isSaved(): boolean {
    return this.#unsaved.size === 0;
  }

  get(key: string): unknown {
    if (this.#unsaved.has(key)) return this.#unsaved.get(key);
    return attempt(() => JSON.parse(window[this.storage][this.prefix + key]));
  }

  /** Those whose keys begin with `start`, in the order of the keys. */
  entries(start = ''): Entries {
    const stored = (attempt(() => Object.keys(window[this.storage])) ?? [])
      .filter((key) => key.startsWith(this.prefix))
      .map((key) => key.slice(this.prefix.length));
    return [...new Set([...stored, ...this.#unsaved.keys()])]
      .filter((key) => key.startsWith(start))
      .sort()
      .map((key): Entries[number] => [key, this.get(key)])
      .filter(([, value]) => value !== undefined);
  }

  set(key: string, value: unknown): void {
    this.#unsaved.set(key, value);
    for (const [waiting, content] of this.#unsaved) {
      attempt(() => {
        if (content === undefined) window[this.storage].removeItem(this.prefix + waiting);
        else window[this.storage].setItem(this.prefix + waiting, JSON.stringify(content));
        this.#unsaved.delete(waiting);
      });
    }
  }
}

export function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}
