// What of a chat is sent to the model. The thread marks what is not, from the same function.

/** @import { Message } from "./records.js" */
/**
 * "old": left out to make room. "refused": its request failed before any text came.
 * "images": its text is sent, but the model takes no images.
 * @typedef {"old" | "refused" | "images"} Omission
 *
 * @typedef {object} Scope
 * @property {string} [leftOut] The last of the old messages.
 * @property {boolean} [takesImages]
 */

/**
 * One for each message, or undefined where it is sent whole.
 * @param {Message[]} path
 * @param {Scope} scope
 * @returns {(Omission | undefined)[]}
 */
export function omissions(path, { leftOut, takesImages }) {
  const lastOld = path.findIndex(({ id }) => id === leftOut);
  return path.map(({ role, images }, at) => {
    const next = path[at + 1];
    if (at <= lastOld) return "old";
    if (role === "user" && next?.state === "failed" && !next.content) return "refused";
    return images?.length && takesImages === false ? "images" : undefined;
  });
}

/**
 * The messages as the API takes them.
 * @param {Message[]} path
 * @param {Scope & { system: string }} scope
 * @param {Message} [begun] A reply that the model is to go on with.
 */
export function prompt(path, scope, begun) {
  const omitted = omissions(path, scope);
  /** @type {{ role: string, content: string | object[] }[]} */
  const messages = scope.system.trim() ? [{ role: "system", content: scope.system }] : [];
  for (const [at, { role, content: text, images = [] }] of path.entries()) {
    if (omitted[at] === "old" || omitted[at] === "refused" || (!text && !images.length)) continue;
    const parts = omitted[at]
      ? []
      : images.map((url) => ({ type: "image_url", image_url: { url } }));
    messages.push({ role, content: parts.length ? [...parts, { type: "text", text }] : text });
  }
  return begun ? [...messages, { role: begun.role, content: begun.content }] : messages;
}
