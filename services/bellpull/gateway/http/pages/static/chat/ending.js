// How a reply ended, if not well, and the ways on from there.

import { element, setText } from "../shared/dom.js";
import { textButton } from "../shared/icons.js";

/** @import { Actions } from "./actions.js" */
/** @import { Situation } from "./message.js" */
/** @import { Message } from "./records.js" */

const ENDINGS = {
  open: "Unfinished: its tab was closed or reloaded, or is still writing it.",
  length: "Cut off at the length limit.",
  stopped: "Stopped.",
  edited: "Edited by you.",
  done: "",
  failed: "",
};

/**
 * @param {Message} reply
 * @param {boolean} hasEarlier
 */
function describe({ state, content, reasoning, error, isFull }, hasEarlier) {
  if (isFull && hasEarlier) return "This chat has filled the model's context.";
  if (isFull && (content || reasoning)) {
    const filler = content ? "This reply" : "Its reasoning";
    return `${filler} has filled the model's context. Regenerate, or choose a model with more room.`;
  }
  if (isFull) return "This message is too long for the model. Shorten it, or the system prompt.";
  if (state === "done" && !content.trim()) return "The reply is empty.";
  return error || ENDINGS[state];
}

export class Ending {
  #reply;
  #actions;
  #how = element("span");
  #cause = element("small");
  #carryOn = textButton("Keep writing", () => this.#actions.carryOn(this.#reply));
  #waysOn = [
    textButton("Leave out the oldest messages", () => this.#actions.makeRoom(this.#reply)),
    textButton("Ask in a new chat", () => this.#actions.askInNewChat(this.#reply)),
  ];
  element = element(
    "p",
    { class: "ending" },
    this.#how,
    ...this.#waysOn,
    this.#carryOn,
    this.#cause,
  );

  /**
   * @param {Message} reply
   * @param {Actions} actions
   */
  constructor(reply, actions) {
    this.#reply = reply;
    this.#actions = actions;
  }

  /**
   * @param {boolean} isLive
   * @param {Situation} situation
   */
  update(isLive, { hasEarlier, model }) {
    const { state, content, error = "", isFull } = this.#reply;
    const how = isLive ? "" : describe(this.#reply, hasEarlier);
    setText(this.#how, how);
    setText(this.#cause, isFull ? error : "");
    this.element.hidden = !how;
    this.element.classList.toggle("error", state === "failed");
    const canMakeRoom = isFull && hasEarlier && this.#actions.conversation.isIdleEnd(this.#reply);
    for (const button of this.#waysOn) button.hidden = !canMakeRoom;
    this.#carryOn.hidden = !content.trim() || (isFull === true && model === this.#reply.model);
  }
}
