// Which model a chat's next reply comes from, and the menu that changes it.

import { byId, element, morph, setText } from "../shared/dom.js";
import { Stored } from "../shared/stored.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Model, Server } from "./server.js" */

const STATES = {
  loaded: "",
  loading: " (loading)",
  unloaded: " (not loaded)",
  failed: " (failed)",
};

export class Models {
  #select = byId("model", HTMLSelectElement);
  #stored = new Stored("model.v1");
  #forNewChats = this.#stored.get();
  #server;

  /**
   * @param {Server} server
   * @param {(name: string) => void} onChoice
   */
  constructor(server, onChoice) {
    this.#server = server;
    this.#select.addEventListener("change", () => {
      this.#forNewChats = this.#select.value;
      this.#stored.set(this.#forNewChats);
      onChoice(this.#forNewChats);
    });
  }

  get #listed() {
    return this.#server.models?.filter((model) => model.chats) ?? [];
  }

  /**
   * A chat keeps its model. If that is gone, another stands in only where there is no choice.
   * @param {Conversation} conversation
   * @returns {Partial<Model>} Only its name, if it is not served.
   */
  of({ model: own }) {
    const listed = this.#listed;
    const wanted = listed.find(({ name }) => name === (own ?? this.#forNewChats));
    if (wanted || !listed.length) return wanted ?? { name: own };
    if (own) return listed.length === 1 ? listed[0] : { name: own };
    this.#forNewChats = listed[0].name; // so that it stays when the server's order changes
    return listed[0];
  }

  /**
   * Why a message with these images cannot be sent to the chat's model.
   * @param {Conversation} conversation
   * @param {string[]} images
   */
  obstacle(conversation, images) {
    const { name, state, takesImages } = this.of(conversation);
    if (!state && this.#listed.length) return `${name} is not served now. Choose another model.`;
    if (takesImages !== false || !images.length) return "";
    return `${name} does not take images. Remove them, or choose another model.`;
  }

  /** @param {Conversation} conversation */
  show(conversation) {
    const { name = "", state } = this.of(conversation);
    // The server's order changes as models load.
    const sorted = this.#listed.toSorted((a, b) => a.name.localeCompare(b.name));
    const options = sorted.map((model) =>
      element("option", { value: model.name }, model.name + STATES[model.state]),
    );
    if (name && !state) options.push(element("option", { value: name }, `${name} (not served)`));
    morph(this.#select, options);
    if (this.#select.value !== name) this.#select.value = name;
    this.#select.hidden = !options.length;
    this.#select.disabled = options.length < 2;
    const status = byId("status", HTMLElement);
    setText(status, this.#server.problem || this.#news(conversation));
    status.classList.toggle("problem", this.#server.problem !== "");
  }

  /** @param {Conversation} conversation */
  #news(conversation) {
    const { name, state } = this.of(conversation);
    if (this.#server.models?.length && !this.#listed.length) {
      return "No model here generates text. These only embed or rerank.";
    }
    if (state === "loading") return `${name} is loading. Replies begin when it is ready.`;
    if (state === "failed") return `${name} could not be loaded. The server's log says why.`;
    const own = conversation.model;
    if (own && name !== own && name !== conversation.lastModel) {
      return `${own} is not served now. New replies come from ${name}.`;
    }
    return this.obstacle(conversation, []);
  }
}
