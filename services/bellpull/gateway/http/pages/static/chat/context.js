// A chat that has outgrown the model's context, and how much of it to leave out.

import { Refusal, request } from "../shared/api.js";
import { omissions, prompt } from "./prompt.js";

/** @import { Message } from "./records.js" */
/** @import { Order } from "./replies.js" */

/**
 * The page's own images are always valid, so only a limit on all of them can refuse one.
 * @param {unknown} error
 */
export function isTooLarge(error) {
  if (!(error instanceof Refusal)) return false;
  return error.status === 413 || ["context_length_exceeded", "invalid_image"].includes(error.code);
}

/**
 * Whether a reply and its prompt take up the whole context.
 * @param {Message} reply
 * @param {number} context
 */
export function fills({ timings = {} }, context) {
  return timings.cache_n + timings.prompt_n + timings.predicted_n >= context;
}

/**
 * The last message to leave out, so that half of the room is free. Leaving out only what must go
 * would fill the context again at once, and each new start makes the model read the chat anew.
 * @param {Message[]} path
 * @param {Order} order
 * @param {Message} [begun]
 */
export async function lastToLeaveOut(path, order, begun) {
  /** @param {Message} last */
  async function tokensAfter({ id: leftOut }) {
    const body = { ...order.fields, messages: prompt(path, { ...order, leftOut }, begun) };
    try {
      const response = await request("v1/chat/completions/input_tokens", { body });
      return (await response.json()).input_tokens;
    } catch (error) {
      if (isTooLarge(error)) return Number.POSITIVE_INFINITY;
      throw error;
    }
  }

  const omitted = omissions(path, order);
  const replies = path.filter(({ role }, at) => role === "assistant" && omitted[at] !== "old");
  let [low, high] = [0, replies.length - 1];
  const least = await tokensAfter(replies[high]);
  if (least >= order.context) {
    throw new Error("the last message is too long even alone; edit it to make it shorter");
  }
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await tokensAfter(replies[middle])) <= (least + order.context) / 2) high = middle;
    else low = middle + 1;
  }
  return replies[high];
}
