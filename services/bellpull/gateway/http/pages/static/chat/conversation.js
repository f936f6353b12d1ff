// One chat as a tree of messages, and the path through it that is shown.

import { cached } from "../shared/dom.js";
import { newId, stamp } from "./records.js";

/** @import { History } from "./history.js" */
/** @import { Chat, Message, Records } from "./records.js" */

const TITLE_LETTERS = 80;

export class Conversation {
  /** @type {Set<Message>} Those that this tab is streaming. */
  live = new Set();
  onChange = () => {};
  /** The shown path has changed. */
  onChoice = () => {};
  #history;
  /** @type {Map<string, Message[]>} By parent, oldest first. */
  #children = new Map();
  /** @type {Map<string, number>} */
  #chosen = new Map();

  /**
   * @param {History} history
   * @param {Records} [records]
   */
  constructor(history, id = newId(), records) {
    this.id = id;
    this.#history = history;
    if (records) this.absorb(records);
  }

  get #chat() {
    return this.#history.chats.get(this.id);
  }

  get leftOut() {
    return this.#chat?.leftOut;
  }

  get model() {
    return this.#chat?.model ?? this.lastModel;
  }

  /** The one that wrote the last reply that is shown. */
  get lastModel() {
    return this.path().findLast(({ model }) => model)?.model;
  }

  /**
   * A chat exists from its first message on, so before that it does nothing.
   * @param {Pick<Chat, "model" | "leftOut">} fields
   */
  set(fields) {
    if (this.#chat) this.#history.put("chats", { ...this.#chat, ...fields });
  }

  /**
   * Takes in those of its records that were written elsewhere.
   * @param {Records} records
   */
  absorb({ messages, marks }) {
    for (const mark of marks) if (mark.chat === this.id) this.#chosen.set(mark.id, mark.chosen);
    for (const message of messages.filter(({ chat }) => chat === this.id)) {
      const siblings = this.children(message.parent);
      const known = siblings.find(({ id }) => id === message.id);
      if (!known) siblings.push(message);
      else if (!this.live.has(known)) Object.assign(known, message);
      siblings.sort((a, b) => a.created - b.created);
    }
    this.onChoice();
  }

  /** @param {string} parent */
  children(parent) {
    return cached(this.#children, parent, () => []);
  }

  /** From the first message to the last, through the chosen siblings. */
  path() {
    /** @type {(message: Message) => number} */
    const chosen = (message) => this.#chosen.get(message.id) ?? 0;
    const path = [];
    let siblings = this.children("");
    while (siblings.length) {
      const next = siblings.reduce((best, other) => (chosen(other) > chosen(best) ? other : best));
      path.push(next);
      siblings = this.children(next.id);
    }
    return path;
  }

  /**
   * The messages that lead to one that is shown.
   * @param {Message} message
   */
  before({ parent }) {
    const path = this.path();
    return path.slice(0, path.findIndex(({ id }) => id === parent) + 1);
  }

  /**
   * Whether nothing follows it, and nobody may still be writing it.
   * @param {Message} reply
   */
  isIdleEnd(reply) {
    return reply.state !== "open" && !this.children(reply.id).length;
  }

  /** @param {Omit<Message, "id" | "chat" | "created">} fields */
  add(fields) {
    /** @type {Message} */
    const message = { ...fields, id: newId(), chat: this.id, created: stamp() };
    this.children(message.parent).push(message);
    const words = [
      ...message.content
        .slice(0, 4 * TITLE_LETTERS)
        .trim()
        .replace(/\s+/g, " "),
    ];
    const title = words.slice(0, TITLE_LETTERS).join("") || "Image";
    this.#history.put("chats", { id: this.id, title, ...this.#chat, updated: message.created });
    this.changed(message);
    return message;
  }

  /** @param {Message} message */
  changed(message) {
    this.#history.put("messages", message);
    this.onChange();
  }

  /** @param {Message} message */
  choose(message) {
    // Another machine's clock may have been ahead of this one's.
    const others = this.children(message.parent).map(({ id }) => this.#chosen.get(id) ?? 0);
    this.#mark(message, Math.max(stamp(), Math.max(...others) + 1));
    this.onChoice();
  }

  /** @param {Message} message */
  see(message) {
    if (!this.isSeen(message)) this.#mark(message, 0);
  }

  /** @param {Message} message */
  isSeen(message) {
    return this.#chosen.has(message.id);
  }

  /**
   * @param {Message} message
   * @param {number} chosen
   */
  #mark(message, chosen) {
    this.#chosen.set(message.id, chosen);
    this.#history.put("marks", { id: message.id, chat: this.id, chosen });
  }
}
