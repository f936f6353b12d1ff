// Asks the model for replies, and streams them into a conversation.

import { events, request } from "../shared/api.js";
import { reason } from "../shared/format.js";
import { sleep } from "../shared/sleep.js";
import { fills, isTooLarge } from "./context.js";
import { prompt } from "./prompt.js";
import { digest } from "./records.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Message } from "./records.js" */
/**
 * What a request is made from, beside its messages.
 * @typedef {import("./prompt.js").Scope & {
 *   count: number,
 *   system: string,
 *   fields: Record<string, any>,
 *   context: number,
 * }} Order
 */

// A browser opens six connections to a server, and the page needs some for other things.
const MOST_STREAMS = 4;
const LEAVING_MS = 250;

/**
 * A digest of all that shapes a reply, beside the messages that it answers.
 * @param {Order} order
 */
export function recipeOf({ system, fields, leftOut }) {
  return digest(JSON.stringify(leftOut ? [system, fields, leftOut] : [system, fields]));
}

export class Replies {
  /** @type {Map<AbortController, Conversation>} Oldest first. */
  #streams = new Map();

  /** @param {Conversation} conversation */
  stop(conversation) {
    for (const [stream, owner] of this.#streams) if (owner === conversation) stream.abort();
  }

  /**
   * An unseen reply that the same settings made, and that is whole or on its way.
   * @param {Conversation} conversation
   * @param {string} parent
   * @param {Order} order
   */
  spare(conversation, parent, order) {
    const recipe = recipeOf(order);
    return conversation
      .children(parent)
      .filter((reply) => !conversation.isSeen(reply) && reply.recipe === recipe)
      .find((reply) => conversation.live.has(reply) || ["done", "length"].includes(reply.state));
  }

  /**
   * Resolves, when all have ended, to the first of them.
   * @param {Conversation} conversation
   * @param {Message[]} path What they answer.
   * @param {Order} order
   * @param {Message} [begun] A reply to go on with, in place of new ones.
   */
  async ask(conversation, path, order, begun) {
    const parent = path[path.length - 1].id;
    const count = begun ? 1 : order.count;
    const earlier = conversation.children(parent).filter((m) => m.content || m.reasoning).length;
    const { seed } = order.fields;
    const body = {
      ...order.fields,
      // Or asking again would give the same replies.
      seed: Number.isInteger(seed) && seed >= 0 ? seed + earlier : seed,
      messages: prompt(path, order, begun),
      n: count,
      stream: true,
    };
    const stream = new AbortController();
    const streams = [...this.#streams.keys()].filter(({ signal }) => !signal.aborted);
    if (streams.length >= MOST_STREAMS) streams[0].abort();
    this.#streams.set(stream, conversation);
    // The others begin once the request is accepted, so that a refusal shows only once.
    const another = () => begin(conversation, blankReply(conversation, parent), order);
    const replies = [
      begun ? begin(conversation, toGoOn(conversation, begun, order), order) : another(),
    ];
    conversation.choose(replies[0]);
    try {
      const response = await request("v1/chat/completions", { body, signal: stream.signal });
      while (replies.length < count) replies.push(another());
      for (const reply of replies) reply.trace = response.headers.get("x-trace-id") ?? undefined;
      for await (const event of events(response)) take(conversation, replies, event, order);
    } catch (error) {
      // Leaving the page breaks the stream too. That is no failure, and this wait then never ends.
      if (!stream.signal.aborted) await sleep(LEAVING_MS);
      for (const reply of replies.filter((one) => conversation.live.delete(one))) {
        reply.state = stream.signal.aborted ? "stopped" : "failed";
        if (!stream.signal.aborted) reply.error = reason(error);
        reply.isFull = isTooLarge(error);
        conversation.changed(reply);
      }
    } finally {
      this.#streams.delete(stream);
    }
    return replies[0];
  }
}

/**
 * A new reply takes the place of one that ended with no text, if there is one.
 * @param {Conversation} conversation
 * @param {string} parent
 */
function blankReply(conversation, parent) {
  const blank = conversation
    .children(parent)
    .filter((reply) => ["failed", "stopped"].includes(reply.state))
    .find((reply) => !reply.content && !reply.reasoning && conversation.isIdleEnd(reply));
  return blank ?? conversation.add({ parent, role: "assistant", content: "", state: "open" });
}

/**
 * A reply grows in place. It is copied if later messages answer it as it is, if another tab may be
 * writing it, or if the user or another model wrote it.
 * @param {Conversation} conversation
 * @param {Message} begun
 * @param {Order} order
 */
function toGoOn(conversation, begun, order) {
  const { parent, role, content, reasoning, state, model } = begun;
  const isOwn = state !== "edited" && model === order.fields.model;
  if (isOwn && conversation.isIdleEnd(begun)) return begun;
  return conversation.add({ parent, role, content, reasoning, state: "open" });
}

/**
 * @param {Conversation} conversation
 * @param {Message} reply
 * @param {Order} order
 */
function begin(conversation, reply, order) {
  Object.assign(reply, {
    state: "open",
    error: "",
    isFull: false,
    timings: undefined,
    model: order.fields.model,
    recipe: recipeOf(order),
  });
  conversation.live.add(reply);
  conversation.changed(reply);
  return reply;
}

/**
 * @param {Conversation} conversation
 * @param {Message[]} replies
 * @param {any} event
 * @param {Order} order
 */
function take(conversation, replies, event, order) {
  for (const { index, delta, finish_reason: finish, timings } of event.choices ?? []) {
    const reply = replies[index];
    if (!conversation.live.has(reply)) continue; // its chat was deleted
    reply.model = event.model; // a server with one model answers to any name
    reply.content += delta?.content ?? "";
    if (delta?.reasoning_content)
      reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
    if (finish) {
      reply.state = finish === "length" ? "length" : "done";
      reply.timings = timings ?? (replies.length === 1 ? event.timings : undefined);
      reply.isFull = finish === "length" && fills(reply, order.context);
      conversation.live.delete(reply);
    }
    conversation.changed(reply);
  }
}
