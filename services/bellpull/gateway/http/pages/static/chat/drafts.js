// What has been written or attached but not sent: a chat's next message, and edits of its messages.
// All tabs share them, except that each has its own for a new chat.
// Texts are in localStorage, which is written at once, and images, which are
// too large for that, in IndexedDB. The format's version ends both names.

import { sleep } from "../shared/sleep.js";
import { Stored } from "../shared/stored.js";
import { ended, opened } from "./database.js";
import { newId } from "./records.js";

/** @import { Message } from "./records.js" */
/** @typedef {{ text: string, images: string[] }} Draft */

// A draft's *place* is a chat's id, what `placeOfEdit` gives, or this and a tab's id.
const NEW_CHAT = "new:";
const ROLL_CALL_MS = 200;
const IMAGES = "bellpull.draft-images.v1";

/** @param {Message} message */
export function placeOfEdit({ chat, id }) {
  return `${chat}/${id}`;
}

/**
 * As an editor starts with it. A text area has only one kind of line break.
 * @param {Message} message
 * @returns {Draft}
 */
export function draftOf({ content, images = [] }) {
  return { text: content.replace(/\r\n?/g, "\n"), images };
}

export class Drafts {
  onChange = () => {};
  #storedPlace = new Stored("new-chat-place.v1", "sessionStorage");
  placeOfNewChat = this.#storedPlace.get() || NEW_CHAT + newId();
  /** @type {Set<string>} The places that other tabs have said are theirs. */
  #taken = new Set();
  /** @type {Map<string, Draft>} */
  #all = new Map();
  #texts = new Stored("drafts.v1");
  /** @type {IDBDatabase | undefined} */
  #database;
  /** @type {Set<string>} The places whose images are only in this tab. */
  #unsaved = new Set();
  #tabs = new BroadcastChannel("bellpull.drafts.v1");

  async open() {
    this.#tabs.onmessage = ({ data }) => {
      if (data.isRollCall) this.#tabs.postMessage({ taken: this.placeOfNewChat });
      else if (data.taken) this.#taken.add(data.taken);
      else this.#note(data.place, data.change);
    };
    addEventListener("beforeunload", (event) => {
      const isSaved = this.#texts.isSaved && !this.#unsaved.size;
      const hasAny = [...this.#all.keys()].some((place) => !this.#isBlank(place));
      if (!isSaved && hasAny) event.preventDefault();
    });
    for (const [place, text] of Object.entries(this.#storedTexts())) this.#note(place, { text });
    try {
      this.#database = await opened(IMAGES, 1, (database) => {
        database.createObjectStore("images", { keyPath: "place" });
      });
      const transaction = this.#database.transaction("images");
      const reading = transaction.objectStore("images").getAll();
      await ended(transaction);
      for (const { place, images } of reading.result) this.#note(place, { images });
    } catch {
      // The history's banner says that this browser saves nothing.
    }
    if (this.#isBlank(this.placeOfNewChat)) await this.#adoptFromClosedTab();
    this.#storedPlace.set(this.placeOfNewChat);
  }

  async #adoptFromClosedTab() {
    const places = [...this.#all.keys()].filter((p) => p.startsWith(NEW_CHAT) && !this.#isBlank(p));
    if (!places.length) return;
    this.#tabs.postMessage({ isRollCall: true });
    await sleep(ROLL_CALL_MS);
    if (!this.#isBlank(this.placeOfNewChat)) return; // somebody types already
    this.placeOfNewChat = places.find((place) => !this.#taken.has(place)) ?? this.placeOfNewChat;
  }

  /** @param {string} place */
  #isBlank(place) {
    const { text, images } = this.get(place);
    return !text && !images.length;
  }

  /** @param {string} place */
  isCancelledEdit(place) {
    return place.includes("/") && !this.has(place);
  }

  /** @param {string} place */
  has(place) {
    return this.#all.has(place);
  }

  /**
   * @param {string} place
   * @returns {Draft}
   */
  get(place) {
    return this.#all.get(place) ?? { text: "", images: [] };
  }

  /**
   * Whether its editor is open, and shows something else than the message.
   * @param {Message} message
   */
  isEdited(message) {
    const [draft, { text, images }] = [this.#all.get(placeOfEdit(message)), draftOf(message)];
    if (!draft) return false;
    const isSame = draft.text === text && draft.images.length === images.length;
    return !isSame || draft.images.some((image, at) => image !== images[at]);
  }

  /**
   * @param {string} place
   * @param {Partial<Draft> | null} change Null removes the draft.
   */
  change(place, change) {
    const hadImages = this.get(place).images.length > 0;
    this.#note(place, change);
    this.#tabs.postMessage({ place, change });
    const text = this.#all.get(place)?.text;
    this.#texts.set(JSON.stringify({ ...this.#storedTexts(), [place]: text }));
    if (change ? change.images : hadImages) this.#saveImages(place);
  }

  /**
   * Returns the function that undoes it.
   * @param {string} chat
   */
  removeChat(chat) {
    const removed = [...this.#all].filter(([place]) => place.split("/")[0] === chat);
    for (const [place] of removed) this.change(place, null);
    return () => {
      for (const [place, draft] of removed) this.change(place, draft);
    };
  }

  /**
   * @param {string} place
   * @param {Partial<Draft> | null} change
   */
  #note(place, change) {
    if (change) this.#all.set(place, { ...this.get(place), ...change });
    else this.#all.delete(place);
    this.onChange();
  }

  /** @returns {Record<string, string>} */
  #storedTexts() {
    return JSON.parse(this.#texts.get() || "{}");
  }

  /** @param {string} place */
  async #saveImages(place) {
    const { images } = this.get(place);
    if (images.length) this.#unsaved.add(place);
    else this.#unsaved.delete(place);
    if (!this.#database) return;
    try {
      const transaction = this.#database.transaction("images", "readwrite");
      if (images.length) transaction.objectStore("images").put({ place, images });
      else transaction.objectStore("images").delete(place);
      transaction.commit();
      await ended(transaction);
      if (images === this.get(place).images) this.#unsaved.delete(place);
    } catch {
      // The storage is full. The images stay in this tab, which asks before it closes.
    }
  }
}
