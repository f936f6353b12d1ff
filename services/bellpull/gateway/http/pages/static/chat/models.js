// The choice of model, and what the server says that it can do.

import { getJson, NoKeyError } from "../shared/api.js";
import { byId, element, morph, setText } from "../shared/dom.js";
import { reason } from "../shared/format.js";
import { Stored } from "../shared/stored.js";
import { findJaeger } from "../shared/traces.js";

const RETRY_MS = 1500;

export class Models {
  takesImages = false;
  #select = byId("model", HTMLSelectElement);
  #status = byId("status", HTMLElement);
  #wanted = new Stored("model.v1");
  #timer = 0;
  #onChange;

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange;
    this.#select.addEventListener("change", () => {
      this.#wanted.set(this.#select.value);
      this.refresh();
    });
  }

  get chosen() {
    return this.#select.value || undefined;
  }

  /** It goes on asking until there is a model. */
  async refresh() {
    let status = "";
    let mayRetry = true;
    try {
      await findJaeger();
      /** @type {{name: string, capabilities: string[]}[]} */
      const models = (await getJson("v1/models")).models;
      const chatty = models.filter((model) => model.capabilities.includes("completion"));
      this.#list(chatty.map((model) => model.name));
      const chosen = chatty.find((model) => model.name === this.chosen);
      if (chosen) {
        this.takesImages = chosen.capabilities.includes("multimodal");
      } else if (models.length) {
        status = "No model here generates text. These only embed or rerank.";
      } else {
        status = "Waiting for a model…";
        await getJson("health"); // it throws the reason why there is none
      }
    } catch (error) {
      status = reason(error);
      mayRetry = !(error instanceof NoKeyError);
    }
    clearTimeout(this.#timer);
    if (status && mayRetry) this.#timer = setTimeout(() => this.refresh(), RETRY_MS);
    setText(this.#status, status);
    this.#onChange();
  }

  /** @param {string[]} names */
  #list(names) {
    const wanted = [this.#select.value, this.#wanted.get()].find((name) => names.includes(name));
    morph(
      this.#select,
      names.map((value) => element("option", { value }, value)),
    );
    this.#select.value = wanted ?? names[0] ?? "";
    this.#select.hidden = !names.length;
    this.#select.disabled = names.length < 2;
  }
}
