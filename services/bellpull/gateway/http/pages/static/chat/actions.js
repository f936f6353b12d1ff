// What a user can do to a chat, and what must hold before a request goes out.

import { reason } from "../shared/format.js";
import { lastToLeaveOut, leastTokens } from "./context.js";
import { announce, notify } from "./notices.js";
import { recipeOf } from "./replies.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Draft, Drafts } from "./drafts.js" */
/** @import { Models } from "./models.js" */
/** @import { Message } from "./records.js" */
/** @import { Order, Replies } from "./replies.js" */
/** @import { Settings } from "./settings.js" */
/**
 * @typedef {object} Page
 * @property {Drafts} drafts
 * @property {Models} models
 * @property {Replies} replies
 * @property {Settings} settings
 * @property {() => void} onAsk A request has gone out.
 * @property {() => void} compose Puts the focus into the composer.
 * @property {() => Actions} openNewChat
 */

export class Actions {
  #page;

  /**
   * @param {Conversation} conversation
   * @param {Page} page
   */
  constructor(conversation, page) {
    this.conversation = conversation;
    this.drafts = page.drafts;
    this.compose = page.compose;
    this.#page = page;
  }

  /** What of the chat its model is sent. */
  get scope() {
    const { name: model, takesImages } = this.#page.models.of(this.conversation);
    return { leftOut: this.conversation.leftOut, takesImages, model };
  }

  /** @returns {Order} */
  #order() {
    const { name: model, context = Number.POSITIVE_INFINITY } = this.#page.models.of(
      this.conversation,
    );
    const order = this.#page.settings.order();
    return { ...order, ...this.scope, context, fields: { model, ...order.fields } };
  }

  /**
   * Why these messages, and a new one with these images, cannot be sent as they are shown.
   * @param {Message[]} path
   * @param {string[]} [images]
   */
  obstacle(path, images = []) {
    if (path.some((message) => this.drafts.isEdited(message))) {
      return "An earlier message is being edited. Finish or cancel that first.";
    }
    return this.#page.models.obstacle(this.conversation, images);
  }

  /**
   * Says why not.
   * @param {Message[]} path
   * @param {string[]} [images]
   */
  #maySend(path, images) {
    const obstacle = this.obstacle(path, images);
    if (obstacle) notify(obstacle);
    else this.compose();
    return !obstacle;
  }

  /**
   * @param {Message[]} path
   * @param {Message} [begun]
   */
  async #ask(path, begun) {
    const order = this.#order();
    const asked = this.#page.replies.ask(this.conversation, path, order, begun);
    this.#page.onAsk();
    const first = await asked;
    announce(first.error || (first.state === "stopped" ? "Stopped." : "The reply is complete."));
  }

  /**
   * @param {Draft} draft
   * @param {Message[]} path What it follows.
   * @param {string} [model] For a chat that has none yet.
   */
  send({ text: content, images }, path, model = this.#order().fields.model) {
    const { conversation } = this;
    const parent = path.at(-1)?.id ?? "";
    const message = conversation.add({ parent, role: "user", content, images, state: "done" });
    conversation.choose(message);
    conversation.set({ model: conversation.model ?? model });
    this.#ask([...path, message]);
  }

  /**
   * Returns whether it was done.
   * @param {Message} message
   * @param {Draft} draft
   */
  edit(message, draft) {
    const { conversation } = this;
    const { role, parent, reasoning } = message;
    if (role === "user") {
      const path = conversation.before(message);
      if (!this.#maySend(path, draft.images)) return false;
      this.send(draft, path);
    } else {
      const content = draft.text;
      conversation.choose(conversation.add({ parent, role, content, reasoning, state: "edited" }));
      this.compose();
    }
    return true;
  }

  /** @param {Message} reply */
  regenerate(reply) {
    const path = this.conversation.before(reply);
    if (!this.#maySend(path)) return;
    const spare = this.#page.replies.spare(this.conversation, reply.parent, this.#order());
    if (spare) this.conversation.choose(spare);
    else this.#ask(path);
  }

  /** @param {Message} reply */
  carryOn(reply) {
    const path = this.conversation.before(reply);
    if (this.#maySend(path)) this.#ask(path, reply);
  }

  /**
   * Leaves out the oldest messages, and asks for the reply, or the rest of it, again.
   * @param {Message} reply
   */
  async makeRoom(reply) {
    const { conversation } = this;
    const [path, order] = [conversation.before(reply), this.#order()];
    const begun = reply.content.trim() ? reply : undefined;
    if (!this.#maySend(path)) return;
    try {
      const leftOut = await lastToLeaveOut(path, order, begun, reply.recipe !== recipeOf(order));
      // The user may have gone on in another way while the tokens were counted.
      if (conversation.leftOut !== order.leftOut || !conversation.isIdleEnd(reply)) return;
      conversation.set({ leftOut });
      this.#ask(path, begun);
    } catch (error) {
      notify(reason(error));
    }
  }

  /**
   * Sends the message that this reply answers as the first of a new chat.
   * @param {Message} reply
   */
  async askInNewChat(reply) {
    const asked = this.conversation.before(reply).slice(-1);
    const [{ content: text, images = [] }] = asked;
    if (!this.#maySend(asked)) return;
    const order = this.#order();
    try {
      await leastTokens(asked, order);
      this.#page.openNewChat().send({ text, images }, [], order.fields.model);
    } catch (error) {
      notify(reason(error));
    }
  }
}
