// Short ways to the page's elements.

export function find<T extends Element = HTMLElement>(
  selector: string,
  root: ParentNode = document,
): T {
  return root.querySelector(selector) as T;
}

export const button = (selector: string, root?: ParentNode): HTMLButtonElement =>
  find(selector, root);

/** Unchanged text is left alone, so that a screen reader does not repeat it. */
export function setText(selector: string, text: string): void {
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

/** Gives `parent` a copy of `template` for each key. Those that stay are not moved, so keep focus. */
export function setChildren(
  parent: HTMLElement,
  template: string,
  keys: string[],
  prepare: (child: HTMLElement, key: string) => void,
): HTMLElement[] {
  const present = new Map<string, HTMLElement>();
  for (const child of [...parent.children] as HTMLElement[]) {
    const { key = '' } = child.dataset;
    if (keys.includes(key)) present.set(key, child);
    else child.remove();
  }
  return keys.map((key, index) => {
    let child = present.get(key);
    if (!child) {
      const { content } = find<HTMLTemplateElement>(template);
      child = document.importNode(content.firstElementChild as HTMLElement, true);
      child.dataset.key = key;
      prepare(child, key);
      parent.insertBefore(child, parent.children[index] ?? null);
    }
    return child;
  });
}
