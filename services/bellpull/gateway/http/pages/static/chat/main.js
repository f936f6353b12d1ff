// The chat page: joins its parts, and follows the address from chat to chat.

import { drawIcons } from "../shared/icons.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { History } from "./history.js";
import { Models } from "./models.js";
import { announce } from "./notices.js";
import { Replies } from "./replies.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Thread } from "./thread.js";

/** @import { Message } from "./records.js" */

drawIcons();
const chats = new History();
const replies = new Replies();
const settings = new Settings();
const sidebar = new Sidebar(chats);
const models = new Models(redraw);
const composer = new Composer(send, () => replies.stop(current));
const thread = new Thread({ edit, regenerate, carryOn, compose: () => composer.focus() });

/** @type {Map<string, Conversation>} All that this tab has opened, as some may still stream. */
const opened = new Map();
let current = new Conversation(chats);
let isDrawDue = false;

/** However many tokens arrive, the page changes once a frame. */
function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    thread.show(current);
    const last = current.path().at(-1);
    composer.update({
      isStreaming: current.live.size > 0,
      mustWait: last !== undefined && current.live.has(last),
      takesImages: models.takesImages,
    });
  });
}

function showChats() {
  sidebar.show(current.id);
  const title = chats.chats.get(current.id)?.title;
  document.title = title ? `${title} · Bellpull` : "Bellpull";
}

/** @param {Conversation} conversation */
function enter(conversation) {
  current = conversation;
  conversation.onChange = () => conversation === current && redraw();
  opened.set(conversation.id, conversation);
  showChats();
  redraw();
  composer.focus();
}

async function followAddress() {
  const id = location.hash.slice(1);
  if (!chats.chats.has(id)) return enter(new Conversation(chats));
  const conversation = opened.get(id) ?? new Conversation(chats, id, await chats.records(id));
  if (id === location.hash.slice(1)) enter(opened.get(id) ?? conversation);
}

/**
 * @param {string} parent
 * @param {Message} [begun]
 */
async function ask(parent, begun) {
  thread.follow();
  const order = settings.order(models.chosen);
  const first = await replies.ask(current, parent, begun ? { ...order, count: 1 } : order, begun);
  announce(first.error || (first.state === "stopped" ? "Stopped." : "The reply is complete."));
  // A failure may mean another model, and a success without one means that a key was given.
  if (models.chosen ? first.state === "failed" : first.state !== "failed") models.refresh();
}

/**
 * @param {string} content
 * @param {string[]} images
 */
function send(content, images, parent = current.path().at(-1)?.id ?? "") {
  const message = current.add({ parent, role: "user", content, images, state: "done" });
  current.choose(message);
  history.replaceState(null, "", `#${current.id}`);
  ask(message.id);
  chats.save();
}

/**
 * @param {Message} message
 * @param {string} content
 */
function edit({ role, parent, images = [], reasoning }, content) {
  if (role === "user") send(content, images, parent);
  else current.choose(current.add({ parent, role, content, reasoning, state: "edited" }));
  composer.focus();
}

/** @param {Message} reply */
function regenerate({ parent }) {
  const spare = replies.spare(current, parent, settings.order(models.chosen));
  if (spare) current.choose(spare);
  else ask(parent);
  composer.focus();
}

/** @param {Message} reply */
function carryOn(reply) {
  ask(reply.parent, reply);
  composer.focus();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (document.querySelector("dialog[open]") || event.isComposing) return;
  const { key, target } = event;
  if (key === "Escape" && !sidebar.closeDrawer()) replies.stop(current);
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // These need the arrows themselves.
  const isBusy = target instanceof Element && target.closest("textarea, select, pre, .table");
  if (isBusy && (target !== composer.field || composer.field.value)) return;
  if (key === "ArrowLeft" || key === "ArrowRight") thread.step(key === "ArrowLeft" ? -1 : 1);
}

chats.onChange = showChats;
/** @param {Message[]} messages */
chats.onMessages = (messages) => {
  for (const message of messages) opened.get(message.chat)?.absorb([message]);
};
/** @param {string} id */
chats.onRemove = (id) => {
  const conversation = opened.get(id);
  if (!conversation) return;
  conversation.live.clear(); // or their ends would be saved
  replies.stop(conversation);
  opened.delete(id);
  if (conversation === current) location.hash = "";
};
document.addEventListener("keydown", onKey);
models.refresh();
await chats.open();
addEventListener("hashchange", followAddress);
await followAddress();
document.body.classList.remove("loading");
composer.focus();
