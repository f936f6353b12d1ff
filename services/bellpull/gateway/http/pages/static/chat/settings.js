// The system prompt, the sampling fields and the number of replies. Done applies all that was typed,
// or none of it. Until then it is kept apart, also when the dialog closes or the page reloads.

import { byId, element, morph } from "../shared/dom.js";
import { apiKey } from "../shared/key.js";
import { Stored } from "../shared/stored.js";
import { parseNumber } from "./numbers.js";

/** @typedef {Record<string, string>} Values By the fields' names. */

const SET_BY_PAGE = ["model", "messages", "n", "stream"];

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

/** @param {HTMLInputElement} field */
function labelOf(field) {
  return field.labels?.[0].textContent?.trim();
}

/** @param {HTMLInputElement} field */
function numberIn(field) {
  return parseNumber(field.value, field.inputMode === "numeric");
}

/** @param {HTMLInputElement} field */
function problemOf(field) {
  const { min, max } = field.dataset;
  const value = numberIn(field);
  if (!field.value.trim() || (Number(min) <= value && value <= Number(max))) return "";
  const kind = field.inputMode === "numeric" ? "a whole number" : "a number";
  return `${labelOf(field)} is “${field.value}”. Give ${kind} from ${min} to ${max}, or leave it blank.`;
}

export class Settings {
  #applied = new Stored("settings.v1");
  #typed = new Stored("unapplied-settings.v1");
  #dialog = byId("settings", HTMLDialogElement);
  #form = byId("settings-form", HTMLFormElement);
  #count = byId("count", HTMLSelectElement);
  #extra = byId("extra", HTMLTextAreaElement);
  #discard = byId("discard-settings", HTMLButtonElement);
  #numbers = [...this.#form.querySelectorAll("input")];
  #fields = [byId("system", HTMLTextAreaElement), this.#extra, ...this.#numbers];

  constructor() {
    const forget = byId("forget-key", HTMLButtonElement);
    forget.addEventListener("click", () => {
      apiKey.set("");
      location.reload();
    });
    byId("open-settings", HTMLButtonElement).addEventListener("click", () => {
      forget.hidden = !apiKey.get();
      this.#dialog.showModal();
    });
    byId("reset-settings", HTMLButtonElement).addEventListener("click", () => {
      for (const field of this.#numbers) field.value = field.defaultValue;
      this.#keepTyped();
    });
    this.#discard.addEventListener("click", () => {
      this.#typed.set("");
      this.#load();
      this.#dialog.close();
    });
    this.#form.addEventListener("input", () => this.#keepTyped());
    this.#form.addEventListener("submit", () => this.#applyTyped());
    this.#count.addEventListener("change", () => this.#apply({ count: this.#count.value }));
    addEventListener("storage", () => this.#load());
    this.#load();
  }

  /** @returns {Values} */
  #values() {
    const defaults = Object.fromEntries(this.#fields.map((f) => [f.name, f.defaultValue]));
    /** @type {Values} */
    const values = { count: "3", ...defaults, ...objectIn(this.#applied.get()) };
    for (const { name } of this.#numbers) values[name] &&= String(Number(values[name]));
    return values;
  }

  /** @param {Values} changes */
  #apply(changes) {
    this.#applied.set(JSON.stringify({ ...this.#values(), ...changes }));
    this.#load();
  }

  #applyTyped() {
    const changes = Object.fromEntries(this.#fields.map(({ name, value }) => [name, value]));
    for (const field of this.#numbers) {
      changes[field.name] = field.value.trim() && String(numberIn(field));
    }
    this.#typed.set("");
    this.#apply(changes);
  }

  #keepTyped() {
    const values = this.#values();
    const changed = this.#fields.filter(({ name, value }) => value !== values[name]);
    const changes = Object.fromEntries(changed.map(({ name, value }) => [name, value]));
    this.#typed.set(changed.length ? JSON.stringify(changes) : "");
    this.#check();
  }

  #load() {
    const values = { ...this.#values(), ...objectIn(this.#typed.get()) };
    for (const field of this.#fields) field.value = values[field.name];
    this.#count.disabled = this.order().fields.temperature === 0;
    this.#count.title = this.#count.disabled ? "At temperature 0, all replies are the same" : "";
    this.#count.value = this.#count.disabled ? "1" : values.count;
    this.#check();
  }

  /** Says what is wrong, and what will not be sent as it stands. */
  #check() {
    const extra = objectIn(this.#extra.value);
    const advice = 'The request fields are no JSON object. Give one such as {"typical_p": 0.9}.';
    this.#extra.setCustomValidity(extra ? "" : advice);
    for (const field of this.#numbers) field.setCustomValidity(problemOf(field));
    const problems = this.#fields.map((field) => field.validationMessage).filter(Boolean);
    const overridden = this.#numbers.filter(({ name, value }) => value && extra && name in extra);
    const ignored = SET_BY_PAGE.filter((name) => extra && name in extra);
    const remarks = [
      ...overridden.map((field) => `The JSON's "${field.name}" is sent, not ${labelOf(field)}.`),
      ...ignored.map((name) => `The JSON's "${name}" is not sent, as the page sets it.`),
    ];
    morph(byId("settings-notes", HTMLElement), [
      ...problems.map((text) => element("p", { class: "error" }, text)),
      ...remarks.map((text) => element("p", {}, text)),
    ]);
    this.#discard.hidden = byId("unapplied", HTMLElement).hidden = !this.#typed.get();
  }

  /** What was applied, for a request. */
  order() {
    const values = this.#values();
    const given = this.#numbers.filter(({ name }) => values[name]);
    const numbers = Object.fromEntries(given.map(({ name }) => [name, Number(values[name])]));
    /** @type {Record<string, any>} */
    const fields = { ...numbers, ...objectIn(values.extra) };
    for (const name of SET_BY_PAGE) delete fields[name];
    return { count: Number(this.#count.value), system: values.system, fields };
  }
}
