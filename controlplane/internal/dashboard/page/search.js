// A search box, with the count of what it finds. Enter opens a single match.

import { byId, show } from "./dom.js";

export class SearchBox {
  #timer;
  #found; // { text, open } for the last answer
  #entered; // the text that Enter was pressed on before its answer came

  // act is called with the text when typing pauses.
  constructor(id, act) {
    [this.input, this.count] = [byId(id), byId(`${id}-count`)];
    this.input.addEventListener("input", () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => act(this.input.value), 120);
    });
    this.input.addEventListener("keydown", ({ key }) => {
      this.#entered = key === "Enter" ? this.input.value : undefined;
      this.#openIfEntered();
    });
  }

  // set follows the address, unless the reader is typing.
  set(text) {
    if (document.activeElement !== this.input) this.input.value = text;
    if (text !== this.#found?.text) this.found();
  }

  // found takes the answer for a text. open is given only if there is one match.
  found(text, label, open) {
    this.#found = text ? { text, open } : undefined;
    show(this.count, !!text && label);
    this.#openIfEntered();
  }

  #openIfEntered() {
    if (!this.#entered || this.#entered !== this.#found?.text) return;
    this.#entered = undefined;
    if (!this.#found.open) return;
    this.input.blur();
    this.#found.open();
  }
}
