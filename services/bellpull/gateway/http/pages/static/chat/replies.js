// Asks the model for replies, and streams them into a conversation.

import { events, request } from "../shared/api.js";
import { reason } from "../shared/format.js";
import { sleep } from "../shared/sleep.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Message } from "./records.js" */
/** @typedef {{ count: number, system: string, fields: Record<string, any> }} Order */

// A browser opens six connections to a server, and the page needs some for other things.
const MOST_STREAMS = 4;
const LEAVING_MS = 250;

/**
 * The messages as the API takes them.
 * @param {Message[]} path
 * @param {string} system
 */
function prompt(path, system) {
  /** @type {{ role: string, text: string, images: string[] }[]} */
  const turns = system.trim() ? [{ role: "system", text: system, images: [] }] : [];
  for (const { role, content, images = [] } of path) {
    if (!content && !images.length) continue;
    const last = turns.at(-1);
    // A failed reply leaves two user turns in a row, which some templates refuse.
    if (last?.role === role) {
      last.text += `\n\n${content}`;
      last.images.push(...images);
    } else turns.push({ role, text: content, images: [...images] });
  }
  return turns.map(({ role, text, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
}

/** @param {Order} order */
function recipeOf({ system, fields }) {
  let hash = 0;
  for (const byte of new TextEncoder().encode(JSON.stringify([system, fields]))) {
    hash = (Math.imul(hash, 31) + byte) >>> 0;
  }
  return hash.toString(36);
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
   * @param {string} parent A message on the shown path.
   * @param {Order} order
   * @param {Message} [begun] A reply whose text the new one carries on.
   */
  async ask(conversation, parent, order, begun) {
    const path = conversation.path();
    const asked = path.slice(0, path.findIndex(({ id }) => id === parent) + 1);
    const earlier = conversation.children(parent).filter((m) => m.content || m.reasoning).length;
    const { seed } = order.fields;
    const body = {
      ...order.fields,
      seed: seed >= 0 ? seed + earlier : seed, // or asking again would give the same replies
      messages: prompt(begun ? [...asked, begun] : asked, order.system),
      n: order.count,
      stream: true,
    };
    const stream = new AbortController();
    const streams = [...this.#streams.keys()].filter(({ signal }) => !signal.aborted);
    if (streams.length >= MOST_STREAMS) streams[0].abort();
    this.#streams.set(stream, conversation);
    // The others begin once the request is accepted, so that a refusal shows only once.
    const replies = [begin(conversation, parent, order)];
    if (begun) Object.assign(replies[0], { content: begun.content, reasoning: begun.reasoning });
    conversation.choose(replies[0]);
    try {
      const response = await request("v1/chat/completions", { body, signal: stream.signal });
      while (replies.length < order.count) replies.push(begin(conversation, parent, order));
      for (const reply of replies) reply.trace = response.headers.get("x-trace-id") ?? undefined;
      for await (const event of events(response)) take(conversation, replies, event);
    } catch (error) {
      // Leaving the page breaks the stream too. That is no failure, and this wait then never ends.
      if (!stream.signal.aborted) await sleep(LEAVING_MS);
      for (const reply of replies.filter((one) => conversation.live.delete(one))) {
        reply.state = stream.signal.aborted ? "stopped" : "failed";
        if (!stream.signal.aborted) reply.error = reason(error);
        conversation.changed(reply);
      }
    } finally {
      this.#streams.delete(stream);
    }
    return replies[0];
  }
}

/**
 * It takes the place of a reply that ended with no text, if there is one.
 * @param {Conversation} conversation
 * @param {string} parent
 * @param {Order} order
 */
function begin(conversation, parent, order) {
  const blank = conversation
    .children(parent)
    .filter((reply) => ["failed", "stopped"].includes(reply.state))
    .find((reply) => !reply.content && !reply.reasoning && !conversation.children(reply.id).length);
  const reply =
    blank ?? conversation.add({ parent, role: "assistant", content: "", state: "open" });
  Object.assign(reply, {
    state: "open",
    error: "",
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
 */
function take(conversation, replies, event) {
  for (const { index, delta, finish_reason: finish, timings } of event.choices ?? []) {
    const reply = replies[index];
    if (!conversation.live.has(reply)) continue; // its chat was deleted
    reply.content += delta?.content ?? "";
    if (delta?.reasoning_content)
      reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
    if (finish) {
      reply.state = finish === "length" ? "length" : "done";
      reply.timings = timings ?? (replies.length === 1 ? event.timings : undefined);
      conversation.live.delete(reply);
    }
    conversation.changed(reply);
  }
}
