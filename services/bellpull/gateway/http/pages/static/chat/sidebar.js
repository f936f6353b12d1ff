// The list of chats, with renaming, deleting, export and import.

import { byId, cached, element, setChildren, setText } from "../shared/dom.js";
import { counted, reason } from "../shared/format.js";
import { iconButton } from "../shared/icons.js";
import { notify } from "./notices.js";
import { fromFile, toFile } from "./records.js";

/** @import { History } from "./history.js" */
/** @import { Chat } from "./records.js" */

const MOST_IMPORT_BYTES = 256 << 20;

export class Sidebar {
  #history;
  #list = byId("chats", HTMLElement);
  #toggle = byId("toggle-chats", HTMLButtonElement);
  #isDrawer = matchMedia("(max-width: 48rem)");
  /** @type {Map<string, { item: HTMLElement, link: HTMLElement }>} */
  #rows = new Map();

  /** @param {History} history */
  constructor(history) {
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
    if (isOpen && this.#isDrawer.matches) byId("new-chat", HTMLElement).focus();
  }

  /** Returns whether it was open. */
  closeDrawer() {
    const isOpen = this.#isDrawer.matches && this.#toggle.ariaExpanded === "true";
    if (isOpen) this.#setOpen(false);
    return isOpen;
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
    this.closeDrawer();
    const records = await this.#history.remove(chat.id);
    notify(`Deleted “${chat.title}”.`, { label: "Undo", act: () => this.#history.add(records) });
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
      const before = this.#history.chats.size;
      await this.#history.add(fromFile(await file.text()));
      notify(`Imported ${counted(this.#history.chats.size - before, "new chat")}.`);
    } catch (error) {
      notify(`Nothing was imported from ${file.name}. ${reason(error)}`);
    }
  }
}
