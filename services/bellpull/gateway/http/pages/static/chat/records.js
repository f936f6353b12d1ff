// The stored format of chats, in the browser's database and in exported files alike.
// An optional field may be added. Any other change needs a new VERSION, and a migration.

export const VERSION = 1;
const FORMAT = "bellpull-chats";

/**
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string} [model] The one that was chosen for it.
 * @property {string} [leftOut] This message and those before it are not sent, to make room.
 *
 * A chat is a tree of messages. A message's text only grows, in the tab that set its state to
 * "open", and an edit makes a sibling, so two tabs do not overwrite each other's text.
 * @typedef {object} Message
 * @property {string} id
 * @property {string} chat
 * @property {string} parent Empty for a first message.
 * @property {number} created
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {"open" | "done" | "length" | "stopped" | "failed" | "edited"} state
 * @property {string[]} [images] Data URLs.
 * @property {string} [reasoning]
 * @property {string} [error]
 * @property {boolean} [isFull] It failed or was cut off because the chat is too large.
 * @property {string} [model]
 * @property {string} [recipe] A digest of the settings that made it.
 * @property {string} [trace]
 * @property {Record<string, number>} [timings]
 *
 * A message with a mark has been seen. Of siblings, the one chosen last is shown.
 * @typedef {{ id: string, chat: string, chosen: number }} Mark
 *
 * @typedef {{ chats: Chat[], messages: Message[], marks: Mark[] }} Records
 * @typedef {keyof Records} Kind
 */

/** @type {Kind[]} */
export const KINDS = ["chats", "messages", "marks"];

/** @returns {Records} */
export function noRecords() {
  return { chats: [], messages: [], marks: [] };
}

/** Not `randomUUID`, which a page on plain HTTP lacks. */
export function newId() {
  const words = [...crypto.getRandomValues(new Uint32Array(3))];
  return words.map((word) => word.toString(36)).join("");
}

/** @param {string} text */
export function digest(text) {
  let hash = 0;
  for (const byte of new TextEncoder().encode(text)) hash = (Math.imul(hash, 31) + byte) >>> 0;
  return hash.toString(36);
}

let latest = 0;

/** The time in milliseconds, but never the same twice. */
export function stamp() {
  latest = Math.max(latest + 1, Date.now());
  return latest;
}

/** @typedef {(value: any) => boolean} Check */
/** @type {Check} */
const text = (value) => typeof value === "string";
/** @type {Check} */
const id = (value) => text(value) && /^[\w-]{1,64}$/.test(value);
/** @type {Check} */
const image = (value) => text(value) && value.startsWith("data:image/");
/** @type {(check: Check) => Check} */
const optional = (check) => (value) => value === undefined || check(value);
/** @type {(...allowed: string[]) => Check} */
const oneOf =
  (...allowed) =>
  (value) =>
    allowed.includes(value);

/** @type {Record<Kind, Record<string, Check>>} */
const CHECKS = {
  chats: {
    id,
    title: text,
    updated: Number.isFinite,
    model: optional(text),
    leftOut: optional(id),
  },
  marks: { id, chat: id, chosen: Number.isFinite },
  messages: {
    id,
    chat: id,
    parent: text,
    created: Number.isFinite,
    role: oneOf("user", "assistant"),
    content: text,
    state: oneOf("open", "done", "length", "stopped", "failed", "edited"),
    images: optional((value) => Array.isArray(value) && value.every(image)),
    reasoning: optional(text),
    error: optional(text),
    isFull: optional((value) => typeof value === "boolean"),
    model: optional(text),
    recipe: optional(text),
    trace: optional(text),
    timings: optional((value) => Object.values(value ?? [null]).every(Number.isFinite)),
  },
};

/** @param {Records} records */
export function toFile(records) {
  return JSON.stringify({ format: FORMAT, version: VERSION, ...records }, null, 1);
}

/**
 * @param {string} json
 * @returns {Records}
 */
export function fromFile(json) {
  let file;
  try {
    file = JSON.parse(json);
  } catch {
    throw new Error("it is not complete JSON; choose a file that Export saved");
  }
  if (file?.format !== FORMAT) throw new Error("it has no chats; choose a file that Export saved");
  if (file.version !== VERSION) {
    throw new Error(`it has version ${file.version}, and this page reads ${VERSION}; upgrade`);
  }
  for (const kind of KINDS) {
    if (!Array.isArray(file[kind])) throw new Error(`it has no list of ${kind}`);
    for (const [at, record] of file[kind].entries()) {
      const wrong = Object.entries(CHECKS[kind]).find(([name, check]) => !check(record?.[name]));
      if (wrong) throw new Error(`${kind}[${at}].${wrong[0]} is damaged`);
    }
  }
  return { chats: file.chats, messages: file.messages, marks: file.marks };
}
