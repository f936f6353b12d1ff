// One chat as a tree of messages, and the path through it that is shown.

import { cached } from "../shared/dom.js";
import { newId, stamp } from "./records.js";

/** @import { History } from "./history.js" */
/** @import { Message, Records } from "./records.js" */

const TITLE_LETTERS = 80;

export class Conversation {
  /** @type {Set<Message>} Those that this tab is streaming. */
  live = new Set();
  onChange = () => {};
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
    this.absorb(records?.messages ?? []);
    for (const mark of records?.marks ?? []) this.#chosen.set(mark.id, mark.chosen);
  }

  /**
   * Takes in messages that were written elsewhere.
   * @param {Message[]} messages
   */
  absorb(messages) {
    for (const message of messages) {
      const siblings = this.children(message.parent);
      const known = siblings.find(({ id }) => id === message.id);
      if (!known) siblings.push(message);
      else if (!this.live.has(known)) Object.assign(known, message);
      siblings.sort((a, b) => a.created - b.created);
    }
    this.onChange();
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
    const title =
      this.#history.chats.get(this.id)?.title ??
      (words.slice(0, TITLE_LETTERS).join("") || "Image");
    this.#history.put("chats", { id: this.id, title, updated: message.created });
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
    this.onChange();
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
