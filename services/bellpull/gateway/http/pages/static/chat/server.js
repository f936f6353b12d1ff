// Keeps asking the server for its models and its health, so that a change or a silence is noticed.

import { NoKeyError, request } from "../shared/api.js";
import { reason } from "../shared/format.js";
import { askForKey } from "../shared/key.js";
import { findJaeger } from "../shared/traces.js";

/**
 * @typedef {object} Model
 * @property {string} name
 * @property {boolean} chats
 * @property {boolean} takesImages
 * @property {number} context
 * @property {"loaded" | "loading" | "unloaded" | "failed"} state
 */

const POLL_MS = 4000;
const EAGER_POLL_MS = 1500;
const SILENCE_MS = 3000;
const SILENT = "The server is not answering. Replies go on when it does.";

/**
 * @param {any} list
 * @returns {Model[]}
 */
function modelsIn({ data, models }) {
  return data.map((/** @type {any} */ entry, /** @type {number} */ at) => ({
    name: entry.id,
    chats: models[at].capabilities.includes("completion"),
    takesImages: models[at].capabilities.includes("multimodal"),
    context: entry.max_model_len,
    state: entry.status.failed ? "failed" : entry.status.value,
  }));
}

export class Server {
  /** @type {Model[] | undefined} As last heard. */
  models;
  /** Why it would not reply now. */
  problem = "";
  #onChange;
  #isAwaited;
  #timer = 0;
  #isPolling = false;
  #isHeard = false;

  /**
   * @param {() => void} onChange
   * @param {() => boolean} isAwaited Whether a reply is on its way.
   */
  constructor(onChange, isAwaited) {
    this.#onChange = onChange;
    this.#isAwaited = isAwaited;
    document.addEventListener("visibilitychange", () => this.poll());
  }

  /** It goes on by itself, while the page is visible and has a key if it needs one. */
  async poll() {
    if (this.#isPolling || document.hidden) return;
    clearTimeout(this.#timer);
    this.#isPolling = true;
    const options = { signal: AbortSignal.timeout(SILENCE_MS), mayAsk: false };
    let lacksKey = false;
    try {
      this.models = modelsIn(await (await request("v1/models", options)).json());
      if (!this.#isHeard) await findJaeger();
      this.#isHeard = true;
      await request("health", options); // it throws the reason why nothing is served
      this.problem = "";
    } catch (error) {
      this.#isHeard = false; // it may come back with other settings
      lacksKey = error instanceof NoKeyError;
      this.problem = options.signal.aborted ? SILENT : reason(error);
    }
    this.#isPolling = false;
    this.#onChange();
    if (lacksKey && !(await askForKey())) return;
    const pauseMs = this.problem || this.#isAwaited() ? EAGER_POLL_MS : POLL_MS;
    this.#timer = setTimeout(() => this.poll(), lacksKey ? 0 : pauseMs);
  }
}
