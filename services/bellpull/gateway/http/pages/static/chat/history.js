// Keeps chats: saves them soon after each change, holds what cannot be saved, and tells other tabs.

import { Stored } from "../shared/stored.js";
import { openDatabase, read, write } from "./database.js";
import { newsIn } from "./merge.js";
import { KINDS, noRecords, VERSION } from "./records.js";

/** @import { Chat, Kind, Mark, Message, Records } from "./records.js" */
/** @typedef {{ kind: Kind, record: Chat | Message | Mark, isSent: boolean }} Change */

const SAVE_MS = 400;
const RETRY_MS = 3000;

const NEWER =
  "A newer Bellpull has saved chats in this browser. They are untouched, but this page cannot " +
  "show them or save new ones. Export to keep what you write here.";
const FORBIDDEN = "This browser does not let the page save chats. Export to keep them.";
const FULL =
  "The browser's storage is full, so the latest messages are only in this tab. " +
  "Delete old chats to make room, or export.";

/** @param {Iterable<Change>} changes */
function recordsOf(changes) {
  const records = noRecords();
  for (const { kind, record } of changes) /** @type {object[]} */ (records[kind]).push(record);
  return records;
}

export class History {
  /** @type {Map<string, Chat>} */
  chats = new Map();
  /** Why changes are not being saved. */
  problem = "";
  /** The list of chats, or the problem, has changed. */
  onChange = () => {};
  /** @type {(records: Records) => void} These have come from another tab or a file. */
  onRecords = () => {};
  /** @type {(chat: string) => void} */
  onRemove = () => {};

  /** @type {IDBDatabase | undefined} */
  #database;
  /** @type {Map<string, Change>} */
  #unsaved = new Map();
  #timer = 0;
  /** What was unsaved when the page went away. Unlike the database, it is written at once. */
  #lastWords = new Stored(`unsaved.v${VERSION}`, "sessionStorage");
  #tabs = new BroadcastChannel(`bellpull.chats.v${VERSION}`);

  async open() {
    /** @type {Change[]} */
    const lastWords = JSON.parse(this.#lastWords.get() || "[]");
    this.#lastWords.set("");
    try {
      const database = await openDatabase();
      database.onversionchange = () => this.#lose(NEWER);
      database.onclose = () => this.#lose("The browser has cleared its chats. Export, and reload.");
      this.#list((await read(database, undefined, ["chats"])).chats);
      this.#database = database;
    } catch (error) {
      this.#lose(error instanceof Error && error.name === "VersionError" ? NEWER : FORBIDDEN);
    }
    for (const { kind, record } of lastWords) this.put(kind, record);
    this.#tabs.onmessage = ({ data }) => {
      if (data.removed) return this.#forget(data.removed);
      this.#list(data.chats);
      this.onRecords({ ...data, marks: [] }); // each tab keeps to the branch that it shows
    };
    // A phone may end a hidden page without another word.
    document.addEventListener("visibilitychange", () => this.save());
    addEventListener("pagehide", () => {
      this.#lastWords.set(JSON.stringify([...this.#unsaved.values()]));
      this.save();
    });
    addEventListener("pageshow", () => this.#lastWords.set(""));
    addEventListener("beforeunload", (event) => {
      this.save();
      if (this.problem && recordsOf(this.#unsaved.values()).messages.length) event.preventDefault();
    });
  }

  /** @param {string} problem */
  #lose(problem) {
    this.save();
    this.#database?.close();
    this.#database = undefined;
    this.#report(problem);
  }

  /** @param {string} problem */
  #report(problem) {
    if (problem === this.problem) return;
    this.problem = problem;
    this.onChange();
  }

  /** @param {Chat[]} chats */
  #list(chats) {
    for (const chat of chats) this.chats.set(chat.id, chat);
    if (chats.length) this.onChange();
  }

  /**
   * @template {Kind} Which
   * @param {Which} kind
   * @param {Records[Which][number]} record
   */
  put(kind, record) {
    this.#unsaved.set(`${kind}/${record.id}`, { kind, record, isSent: false });
    if ("title" in record) this.#list([record]);
    this.#saveSoon();
  }

  #saveSoon() {
    this.#timer ||= setTimeout(() => this.save(), this.problem ? RETRY_MS : SAVE_MS);
  }

  async save() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    const batch = new Map([...this.#unsaved].filter(([, change]) => !change.isSent));
    if (!this.#database || !batch.size) return;
    const records = recordsOf(batch.values());
    for (const change of batch.values()) change.isSent = true;
    let problem = "";
    try {
      await write(this.#database, records, "put");
      for (const [key, change] of batch) {
        if (this.#unsaved.get(key) === change) this.#unsaved.delete(key);
      }
      this.#tabs.postMessage(records);
    } catch (error) {
      for (const change of batch.values()) change.isSent = false;
      problem = error instanceof Error && error.name === "QuotaExceededError" ? FULL : FORBIDDEN;
      this.#saveSoon();
    }
    if (this.#database && (problem || !this.#unsaved.size)) this.#report(problem);
  }

  /**
   * Saved or not.
   * @param {string} [chat] Only this one's.
   */
  async records(chat) {
    const before = [...this.#unsaved];
    /** @type {Map<string, Change>} */
    const all = new Map();
    for (const saved of this.#database ? await this.#read(this.#database, chat) : []) {
      for (const kind of KINDS) {
        for (const record of saved[kind])
          all.set(`${kind}/${record.id}`, { kind, record, isSent: true });
      }
    }
    for (const [key, change] of [...before, ...this.#unsaved]) all.set(key, change);
    return recordsOf([...all.values()].filter((change) => !chat || chatOf(change) === chat));
  }

  /**
   * What is stored, and then what other tabs saved during the read, which it may lack.
   * @param {IDBDatabase} database
   * @param {string} [chat]
   */
  async #read(database, chat) {
    /** @type {Records[]} */
    const news = [];
    const note = (/** @type {MessageEvent} */ { data }) => data.removed || news.push(data);
    this.#tabs.addEventListener("message", note);
    try {
      return [await read(database, chat), ...news];
    } finally {
      this.#tabs.removeEventListener("message", note);
    }
  }

  /**
   * Adds those that are not here yet, and the rest of replies that have grown. Returns them.
   * @param {Records} records
   */
  async add(records) {
    const added = newsIn(records, await this.records());
    for (const kind of KINDS) for (const record of added[kind]) this.put(kind, record);
    this.onRecords(added);
    await this.save();
    return added;
  }

  /**
   * Returns what `add` needs to undo it.
   * @param {string} chat
   */
  async remove(chat) {
    const records = await this.records(chat);
    this.#forget(chat);
    this.#tabs.postMessage({ removed: chat });
    if (this.#database) await write(this.#database, records, "delete");
    await this.save();
    if (this.#database && !this.#unsaved.size) this.#report("");
    return records;
  }

  /** @param {string} chat */
  #forget(chat) {
    this.onRemove(chat);
    for (const [key, change] of this.#unsaved)
      if (chatOf(change) === chat) this.#unsaved.delete(key);
    this.chats.delete(chat);
    this.onChange();
  }
}

/** @param {Change} change */
function chatOf({ record }) {
  return "chat" in record ? record.chat : record.id;
}
