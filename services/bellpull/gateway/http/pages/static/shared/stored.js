// A small value in the browser's storage. Its format's version ends its name, so a page never
// reads or overwrites what a newer one wrote.

export class Stored {
  #name;
  #area;
  /** @type {string | undefined} It stands in when the storage is full or forbidden. */
  #unsaved;

  /**
   * @param {string} name
   * @param {"localStorage" | "sessionStorage"} area
   */
  constructor(name, area = "localStorage") {
    this.#name = `bellpull.${name}`;
    this.#area = area;
  }

  get isSaved() {
    return this.#unsaved === undefined;
  }

  get() {
    try {
      return this.#unsaved ?? window[this.#area].getItem(this.#name) ?? "";
    } catch {
      return "";
    }
  }

  /** @param {string} text */
  set(text) {
    try {
      if (text) window[this.#area].setItem(this.#name, text);
      else window[this.#area].removeItem(this.#name);
      this.#unsaved = undefined;
    } catch {
      this.#unsaved = text;
    }
  }
}
