// The system prompt, the sampling fields and the number of replies.

import { byId } from "../shared/dom.js";
import { apiKey } from "../shared/key.js";
import { Stored } from "../shared/stored.js";

/** @import { Order } from "./replies.js" */

/**
 * Undefined unless it is blank or a JSON object.
 * @param {string} text
 * @returns {Record<string, any> | undefined}
 */
function objectIn(text) {
  try {
    // A phone's keyboard curls the quotes.
    const value = JSON.parse(
      (text.includes('"') ? text : text.replace(/[“”]/g, '"')).trim() || "{}",
    );
    return value?.constructor === Object ? value : undefined;
  } catch {
    return undefined;
  }
}

export class Settings {
  #stored = new Stored("settings.v1");
  #dialog = byId("settings", HTMLDialogElement);
  #form = byId("settings-form", HTMLFormElement);
  #count = byId("count", HTMLSelectElement);
  #system = byId("system", HTMLTextAreaElement);
  #extra = byId("extra", HTMLTextAreaElement);
  #numbers = [...this.#form.querySelectorAll("input")];
  #fields = [this.#count, this.#system, this.#extra, ...this.#numbers];

  constructor() {
    this.#load();
    const forget = byId("forget-key", HTMLButtonElement);
    forget.addEventListener("click", () => {
      apiKey.set("");
      location.reload();
    });
    byId("open-settings", HTMLButtonElement).addEventListener("click", () => {
      forget.hidden = !apiKey.get();
      this.#dialog.showModal();
    });
    for (const field of this.#fields) field.addEventListener("input", () => this.#save());
    this.#form.addEventListener("reset", () => setTimeout(() => this.#save()));
    // Escape leaves a field that is wrong at its last good value.
    this.#dialog.addEventListener("close", () => this.#load());
    addEventListener("storage", () => this.#dialog.open || this.#load());
  }

  #saved() {
    return objectIn(this.#stored.get()) ?? {};
  }

  #load() {
    const saved = this.#saved();
    for (const field of this.#fields) {
      field.value =
        saved[field.name] ?? ("defaultValue" in field ? field.defaultValue : field.value);
    }
    this.#extra.setCustomValidity("");
  }

  #save() {
    const isObject = objectIn(this.#extra.value);
    this.#extra.setCustomValidity(
      isObject ? "" : 'Give a JSON object, such as {"typical_p": 0.9}.',
    );
    const saved = this.#saved();
    for (const field of this.#fields) if (field.validity.valid) saved[field.name] = field.value;
    this.#stored.set(JSON.stringify(saved));
  }

  /**
   * @param {string | undefined} model
   * @returns {Order}
   */
  order(model) {
    const given = this.#numbers.filter((field) => field.value !== "");
    const numbers = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
    /** @type {Record<string, any>} */
    const fields = { model, ...numbers, ...objectIn(this.#extra.value) };
    const count = fields.temperature === 0 ? 1 : Number(this.#count.value) || 1;
    return { count, system: this.#system.value, fields };
  }
}
