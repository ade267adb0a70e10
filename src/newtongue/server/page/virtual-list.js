// A scrolling list that has elements only for the items near its viewport, and for one pinned item.

const ESTIMATED_ROW_HEIGHT = 52;
const OVERSCAN_PIXELS = 400;

export class VirtualList {
  #items = [];
  #offsets = [0];
  #heights = new Map();
  #rows = new Map();
  #pinnedId = null;
  #viewport;
  #list;
  #createRow;

  // `createRow(id)` returns an object with an `element` and an `update(item)` method.
  constructor(viewport, list, createRow) {
    [this.#viewport, this.#list, this.#createRow] = [viewport, list, createRow];
    viewport.addEventListener("scroll", () => this.#render());
    new ResizeObserver(() => this.#render()).observe(viewport);
  }

  getRow(id) {
    return this.#rows.get(id);
  }

  setItems(items, pinnedId) {
    this.#render(items, pinnedId);
  }

  // Scrolls as little as necessary to show the item with some of its neighbors.
  revealItem(id) {
    // The second pass uses the measured heights of the rows that the first one rendered.
    for (let pass = 0; pass < 2; pass++) {
      const index = this.#items.findIndex((item) => item.id === id);
      if (index < 0) return;
      const { scrollTop, clientHeight } = this.#viewport;
      const [top, bottom] = [this.#offsets[index], this.#offsets[index + 1]];
      const margin = Math.max(0, Math.min(2 * ESTIMATED_ROW_HEIGHT, (clientHeight - (bottom - top)) / 2));
      this.#viewport.scrollTop = Math.min(Math.max(scrollTop, bottom + margin - clientHeight), top - margin);
      this.#render();
    }
  }

  #findIndex(offset) {
    const index = this.#offsets.findIndex((value) => value > offset);
    return index < 0 ? this.#items.length : Math.max(0, index - 1);
  }

  // Recomputes the offsets, and keeps the first visible item where it is on screen.
  #layOut(items) {
    const anchorIndex = this.#findIndex(this.#viewport.scrollTop);
    const [anchorId, anchorOffset] = [this.#items[anchorIndex]?.id, this.#offsets[anchorIndex]];
    const { scrollTop } = this.#viewport;
    this.#items = items;
    this.#offsets = [0];
    let shift = 0;
    for (const { id } of items) {
      const offset = this.#offsets.at(-1);
      if (id === anchorId) shift = offset - anchorOffset;
      this.#offsets.push(offset + (this.#heights.get(id) ?? ESTIMATED_ROW_HEIGHT));
    }
    this.#list.style.height = `${this.#offsets.at(-1)}px`;
    if (shift && scrollTop) this.#viewport.scrollTop = scrollTop + shift;
  }

  #render(items = this.#items, pinnedId = this.#pinnedId) {
    if (items !== this.#items) this.#layOut(items);
    this.#pinnedId = pinnedId;
    const { scrollTop, clientHeight } = this.#viewport;
    const first = this.#findIndex(scrollTop - OVERSCAN_PIXELS);
    const last = this.#findIndex(scrollTop + clientHeight + OVERSCAN_PIXELS);
    const indices = new Map();
    items.forEach(({ id }, index) => {
      if ((index >= first && index <= last) || id === pinnedId) indices.set(id, index);
    });
    for (const [id, row] of [...this.#rows]) {
      if (indices.has(id)) continue;
      this.#rows.delete(id);
      row.element.remove();
    }
    this.#updateRows(indices);
    let hasResized = false;
    for (const [id, { element }] of this.#rows) {
      const height = element.offsetHeight;
      if (!height || height === this.#heights.get(id)) continue;
      this.#heights.set(id, height);
      hasResized = true;
    }
    if (hasResized) this.#layOut(items);
    for (const [id, index] of indices) this.#rows.get(id).element.style.top = `${this.#offsets[index]}px`;
  }

  // Keeps the elements in the items' order, which is the tab order. Moving the focused element would blur it.
  #updateRows(indices) {
    let previous = null;
    for (const [id, index] of indices) {
      if (!this.#rows.has(id)) this.#rows.set(id, this.#createRow(id));
      const row = this.#rows.get(id);
      const expected = previous ? previous.nextElementSibling : this.#list.firstElementChild;
      if (expected !== row.element && !row.element.contains(document.activeElement)) {
        this.#list.insertBefore(row.element, expected);
      }
      row.update(this.#items[index]);
      row.element.ariaPosInSet = index + 1;
      row.element.ariaSetSize = this.#items.length;
      previous = row.element;
    }
  }
}
