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
 * @param {Message[]} path
 * @param {Order} order
 * @param {Message} [begun]
 * @returns {Promise<number>}
 */
async function tokensOf(path, order, begun) {
  const body = { ...order.fields, messages: prompt(path, order, begun) };
  try {
    const response = await request("v1/chat/completions/input_tokens", { body });
    return (await response.json()).input_tokens;
  } catch (error) {
    if (isTooLarge(error)) return Number.POSITIVE_INFINITY;
    throw error;
  }
}

/**
 * Of a prompt with only the last message. It throws if even that does not fit.
 * @param {Message[]} path
 * @param {Order} order
 * @param {Message} [begun]
 */
export async function leastTokens(path, order, begun) {
  const least = await tokensOf(path.slice(-1), order, begun);
  if (least < order.context) return least;
  const what = begun ? "the last message and this reply are" : "the last message is";
  const fixes = order.system.trim() ? "shorten that or the system prompt" : "shorten that";
  throw new Error(`${what} too long even alone; ${fixes}, or choose another model`);
}

/**
 * The last message to leave out, so that half of the room is free. Leaving out only what must go
 * would fill the context again at once, and each new start makes the model read the chat anew.
 * @param {Message[]} path
 * @param {Order} order
 * @param {Message | undefined} begun
 * @param {boolean} mayFit Whether something has changed since the chat was found too large.
 */
export async function lastToLeaveOut(path, order, begun, mayFit) {
  const omitted = omissions(path, order);
  const replies = path.filter(({ role }, at) => role === "assistant" && omitted[at] !== "old");
  const cuts = [...(mayFit ? [order.leftOut] : []), ...replies.map(({ id }) => id)];
  const most = ((await leastTokens(path, order, begun)) + order.context) / 2;
  let [low, high] = [0, cuts.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await tokensOf(path, { ...order, leftOut: cuts[middle] }, begun)) <= most) high = middle;
    else low = middle + 1;
  }
  return cuts[high];
}
