// The chat page: joins its parts, and follows the address from chat to chat.

import { drawIcons } from "../shared/icons.js";
import { Stored } from "../shared/stored.js";
import { Actions } from "./actions.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { Drafts } from "./drafts.js";
import { History } from "./history.js";
import { Models } from "./models.js";
import { ignoreRepeats } from "./repeats.js";
import { Replies } from "./replies.js";
import { Server } from "./server.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Thread } from "./thread.js";

/** @import { Draft } from "./drafts.js" */
/** @import { Records } from "./records.js" */

drawIcons();
ignoreRepeats();
const chats = new History();
const drafts = new Drafts();
const replies = new Replies();
const settings = new Settings();
const sidebar = new Sidebar(chats, drafts);
const server = new Server(refresh, () => current.live.size > 0);
const models = new Models(server, chooseModel);
const composer = new Composer(drafts, send, () => replies.stop(current));
const thread = new Thread();
const compose = () => composer.focus();
const page = { drafts, models, replies, settings, compose, onAsk, openNewChat };

/** @type {Map<string, Conversation>} All that this tab has opened, as some may still stream. */
const opened = new Map();
let current = new Conversation(chats);
let actions = new Actions(current, page);
let isDrawDue = false;

function placeOfDraft() {
  return chats.chats.has(current.id) ? current.id : drafts.placeOfNewChat;
}

function updateComposer() {
  const [path, place] = [current.path(), placeOfDraft()];
  composer.update({
    place,
    isStreaming: current.live.size > 0,
    mustWait: path.slice(-1).some((last) => current.live.has(last)),
    takesImages: actions.scope.takesImages,
    obstacle: actions.obstacle(path, drafts.get(place).images),
  });
}

/** However many tokens arrive, the page changes once a frame. */
function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    thread.show(actions);
    updateComposer();
  });
}

/** The controls change at once, since the next key may come before the next frame. */
function refresh() {
  models.show(current);
  updateComposer();
  redraw();
}

function showChats() {
  sidebar.show(current.id);
  const title = chats.chats.get(current.id)?.title;
  document.title = title ? `${title} · Bellpull` : "Bellpull";
  refresh();
}

/** @param {Conversation} conversation */
function enter(conversation) {
  current = conversation;
  actions = new Actions(conversation, page);
  conversation.onChange = () => conversation === current && redraw();
  conversation.onChoice = () => conversation === current && refresh();
  opened.set(conversation.id, conversation);
  showChats();
  composer.focus();
}

async function followAddress() {
  const id = location.hash.slice(1);
  if (!chats.chats.has(id)) {
    // Or a link to that chat would do nothing, once Undo or an import has brought it back.
    if (id) history.replaceState(null, "", "#");
    return enter(new Conversation(chats));
  }
  const conversation = opened.get(id) ?? new Conversation(chats, id, await chats.records(id));
  if (id === location.hash.slice(1)) enter(opened.get(id) ?? conversation);
}

function openNewChat() {
  enter(new Conversation(chats));
  history.pushState(null, "", `#${current.id}`);
  return actions;
}

/** @param {string} model */
function chooseModel(model) {
  current.set({ model });
  refresh();
}

/** @param {Draft} draft */
function send(draft) {
  history.replaceState(null, "", `#${current.id}`);
  thread.stopComparing();
  actions.send(draft, current.path());
}

function onAsk() {
  thread.follow();
  chats.save();
  server.poll();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (document.querySelector("dialog[open]") || event.isComposing) return;
  const { key, target } = event;
  if (key === "Escape" && !sidebar.closeDrawer()) replies.stop(current);
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // These need the arrows themselves.
  const isBusy =
    target instanceof Element && target.closest("textarea, select, pre, .table, .formula");
  if (isBusy && (target !== composer.field || composer.field.value)) return;
  if (key === "ArrowLeft" || key === "ArrowRight") thread.step(key === "ArrowLeft" ? -1 : 1);
}

/** Version 0.1 kept one draft for each tab. */
function adoptTabDraft() {
  const old = new Stored("draft.v1", "sessionStorage");
  const texts = [drafts.get(placeOfDraft()).text, old.get()];
  if (old.get()) drafts.change(placeOfDraft(), { text: texts.filter(Boolean).join("\n\n") });
  old.set("");
}

drafts.onChange = refresh;
chats.onChange = showChats;
/** @param {Records} records */
chats.onRecords = (records) => {
  for (const conversation of opened.values()) conversation.absorb(records);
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
server.poll();
await Promise.all([chats.open(), drafts.open()]);
addEventListener("hashchange", followAddress);
await followAddress();
adoptTabDraft();
document.body.classList.remove("loading");
composer.focus();
