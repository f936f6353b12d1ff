// What a file adds to the chats that are here. Nothing that is here is lost, and nothing in the file.

import { digest } from "./records.js";

/** @import { Message, Records } from "./records.js" */

const KEPT_OF_ID = 50;

/**
 * A reply that has grown here and there in different ways comes as a sibling, with what follows it.
 * Its id is the same at every import, so it comes once.
 * @param {Message[]} messages
 * @param {Map<string, Message>} known
 */
function forked(messages, known) {
  /** @type {Map<string, string>} */
  const newIds = new Map();
  for (const { id, content } of messages) {
    const own = known.get(id)?.content ?? content;
    if (own.startsWith(content) || content.startsWith(own)) continue;
    newIds.set(id, `${id.slice(0, KEPT_OF_ID)}-${digest(content)}`);
  }
  return messages.map((message) => ({
    ...message,
    id: newIds.get(message.id) ?? message.id,
    parent: known.get(message.id)?.parent ?? newIds.get(message.parent) ?? message.parent,
  }));
}

/**
 * Those that are not present, and the replies that have grown.
 * @param {Records} records
 * @param {Records} present
 * @returns {Records}
 */
export function newsIn(records, present) {
  const known = new Map(present.messages.map((message) => [message.id, message]));
  const [chats, marks] = [present.chats, present.marks].map((all) => new Set(all.map((r) => r.id)));
  return {
    chats: records.chats.filter(({ id }) => !chats.has(id)),
    messages: forked(records.messages, known).filter(
      ({ id, content }) => content.length > (known.get(id)?.content.length ?? -1),
    ),
    marks: records.marks.filter(({ id }) => !marks.has(id)),
  };
}
