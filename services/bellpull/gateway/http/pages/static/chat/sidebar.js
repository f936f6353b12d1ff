// The list of chats, with renaming, deleting, export and import.

import { byId, cached, element, setChildren, setText } from "../shared/dom.js";
import { counted, reason } from "../shared/format.js";
import { iconButton } from "../shared/icons.js";
import { notify } from "./notices.js";
import { fromFile, toFile } from "./records.js";

/** @import { Drafts } from "./drafts.js" */
/** @import { History } from "./history.js" */
/** @import { Chat } from "./records.js" */

const MOST_IMPORT_BYTES = 256 << 20;

export class Sidebar {
  #history;
  #drafts;
  #list = byId("chats", HTMLElement);
  #toggle = byId("toggle-chats", HTMLButtonElement);
  #isDrawer = matchMedia("(max-width: 48rem)");
  /** @type {Map<string, { item: HTMLElement, link: HTMLElement }>} */
  #rows = new Map();

  /**
   * @param {History} history
   * @param {Drafts} drafts
   */
  constructor(history, drafts) {
    this.#drafts = drafts;
    this.#history = history;
    this.#setOpen(!this.#isDrawer.matches);
    this.#isDrawer.addEventListener("change", () => this.#setOpen(!this.#isDrawer.matches));
    this.#toggle.addEventListener("click", () =>
      this.#setOpen(this.#toggle.ariaExpanded !== "true"),
    );
    byId("shade", HTMLElement).addEventListener("click", () => this.closeDrawer());
    byId("sidebar", HTMLElement).addEventListener("click", ({ target }) => {
      if (target instanceof Element && target.closest("a")) this.closeDrawer();
    });
    for (const id of ["export", "export-unsaved"]) {
      byId(id, HTMLButtonElement).addEventListener("click", () => this.#export());
    }
    const picker = byId("import-file", HTMLInputElement);
    byId("import", HTMLButtonElement).addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      for (const file of picker.files ?? []) this.#import(file);
      picker.value = "";
    });
  }

  /** @param {boolean} isOpen */
  #setOpen(isOpen) {
    document.body.dataset.sidebar = isOpen ? "open" : "closed";
    this.#toggle.ariaExpanded = String(isOpen);
    const covers = isOpen && this.#isDrawer.matches;
    byId("chat", HTMLElement).inert = covers;
    if (covers) byId("new-chat", HTMLElement).focus();
  }

  /** Returns whether it was open. */
  closeDrawer() {
    const isOpen = this.#isDrawer.matches && this.#toggle.ariaExpanded === "true";
    if (!isOpen) return false;
    this.#setOpen(false);
    this.#toggle.focus();
    return true;
  }

  /** @param {string} current */
  show(current) {
    const chats = [...this.#history.chats.values()].sort((a, b) => b.updated - a.updated);
    const items = chats.map((chat) => {
      const { item, link } = cached(this.#rows, chat.id, () => this.#row(chat.id));
      setText(link, chat.title);
      link.title = chat.title;
      link.ariaCurrent = chat.id === current ? "page" : null;
      return item;
    });
    setChildren(this.#list, items);
    setText(byId("unsaved-reason", HTMLElement), this.#history.problem);
    byId("unsaved", HTMLElement).hidden = !this.#history.problem;
  }

  /** @param {string} id */
  #row(id) {
    const link = element("a", { href: `#${id}`, dir: "auto" });
    /** @type {(act: (chat: Chat) => void) => () => void} */
    const onChat = (act) => () => {
      const chat = this.#history.chats.get(id);
      if (chat) act(chat);
    };
    const rename = iconButton(
      "edit",
      "Rename",
      onChat((chat) => this.#rename(chat)),
    );
    const remove = iconButton(
      "trash",
      "Delete",
      onChat((chat) => this.#remove(chat)),
    );
    return { item: element("li", {}, link, rename, remove), link };
  }

  /** @param {Chat} chat */
  #rename(chat) {
    const title = prompt("The chat's name", chat.title)?.trim();
    if (title) this.#history.put("chats", { ...chat, title });
  }

  /** @param {Chat} chat */
  async #remove(chat) {
    const row = this.#rows.get(chat.id)?.item;
    const neighbour = (row?.nextElementSibling ?? row?.previousElementSibling)?.querySelector("a");
    if (!this.closeDrawer()) neighbour?.focus();
    const records = await this.#history.remove(chat.id);
    const restoreDrafts = this.#drafts.removeChat(chat.id);
    const act = () => {
      this.#history.add(records);
      restoreDrafts();
    };
    notify(`Deleted “${chat.title}”.`, { label: "Undo", act });
  }

  async #export() {
    const file = new Blob([toFile(await this.#history.records())], { type: "application/json" });
    const href = URL.createObjectURL(file);
    const download = `bellpull-chats-${new Date().toISOString().slice(0, 10)}.json`;
    element("a", { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** @param {File} file */
  async #import(file) {
    this.closeDrawer();
    try {
      if (file.size > MOST_IMPORT_BYTES)
        throw new Error(`it is over ${MOST_IMPORT_BYTES >> 20} MiB`);
      const { chats, messages } = await this.#history.add(fromFile(await file.text()));
      const fresh = new Set(chats.map(({ id }) => id));
      const others = messages.filter(({ chat }) => !fresh.has(chat)).length;
      const more = others ? `, and ${counted(others, "message")} of chats that were here` : "";
      notify(`Imported ${counted(chats.length, "new chat")}${more}.`);
    } catch (error) {
      notify(`Nothing was imported from ${file.name}. ${reason(error)}`);
    }
  }
}
