// One message on the page: its text, how it ended, its figures and its buttons.

import { element, morph, setChildren, setText } from "../shared/dom.js";
import { counted, number, percent } from "../shared/format.js";
import { iconButton, textButton } from "../shared/icons.js";
import { jaegerLink } from "../shared/traces.js";
import { copy } from "./clipboard.js";
import { growWithText, submitsOnEnter } from "./fields.js";
import { Markdown } from "./markdown.js";

/** @import { Message } from "./records.js" */
/**
 * @typedef {object} Actions
 * @property {(message: Message, text: string) => void} edit
 * @property {(message: Message) => void} regenerate
 * @property {(message: Message) => void} carryOn
 */

const ENDINGS = {
  open: "Unfinished: its tab was closed or reloaded, or is still writing it.",
  length: "Cut off at the length limit.",
  stopped: "Stopped.",
  edited: "Edited by you.",
  done: "",
  failed: "",
};

/**
 * Each figure, with its explanation.
 * @param {Record<string, number>} timings
 */
function figures(timings) {
  const { prompt_n: read = 0, cache_n: cached = 0, predicted_n: written = 0 } = timings;
  const { moe_cache_hits: hits = 0, moe_cache_misses: misses = 0 } = timings;
  const { predicted_per_second: speed, prompt_per_second: promptSpeed } = timings;
  return [
    [counted(written, "token") + (speed ? ` at ${number(speed)}/s` : ""), "Generated"],
    [`prompt ${number(read)}${promptSpeed ? ` at ${number(promptSpeed)}/s` : ""}`, "Tokens read"],
    [`${number(cached)} cached`, "Prompt tokens that were found in the cache"],
    ...(hits + misses
      ? [[`expert hits ${percent(hits, hits + misses)}`, "Of the expert cache"]]
      : []),
  ];
}

export class MessageView {
  #message;
  #actions;
  #text = new Markdown();
  #thoughts = new Markdown();
  #summary = element("summary");
  #reasoning = element("details", { class: "reasoning" }, this.#summary, this.#thoughts.element);
  #body = element("div", { class: "body" });
  #how = element("span");
  #carryOn = textButton("Keep writing", () => this.#actions.carryOn(this.#message));
  #ending = element("p", { class: "ending" }, this.#how, this.#carryOn);
  #figures = element("div", { class: "figures" });
  #edit = iconButton("edit", "Edit", () => this.#openEditor());
  #footer = element("footer");
  #isLive = false;
  #shown = "";

  /**
   * @param {Message} message
   * @param {Actions} actions
   */
  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
    const isReply = message.role === "assistant";
    const copying = iconButton("copy", "Copy", () => copy(message.content, copying));
    this.#footer.append(copying, this.#edit);
    if (isReply) {
      const again = iconButton("regenerate", "Regenerate", () => actions.regenerate(message));
      this.#footer.append(again, this.#figures);
      this.#body.append(this.#reasoning, this.#text.element, this.#ending);
      this.#reasoning.addEventListener("toggle", () => this.#showText());
    } else {
      const images = (message.images ?? []).map((src) =>
        element("img", { src, alt: "Your image" }),
      );
      if (images.length) this.#body.append(element("div", { class: "images" }, ...images));
      if (message.content) this.#body.append(element("p", { dir: "auto" }, message.content));
    }
    const attributes = {
      class: `message ${message.role}`,
      "aria-label": isReply ? "Reply" : "You",
    };
    this.element = element("article", attributes, this.#body, this.#footer);
  }

  /** @param {boolean} isLive */
  update(isLive) {
    const { role, state, content, reasoning = "", error, trace = "", timings } = this.#message;
    const link = trace && (jaegerLink(trace) || `monitor#${encodeURIComponent(trace)}`);
    const shown = [isLive, state, content.length, reasoning.length, link].join();
    if (role === "user" || shown === this.#shown) return;
    this.#shown = shown;
    this.#isLive = isLive;
    this.#showText();
    this.element.classList.toggle("live", isLive);
    this.#edit.disabled = isLive;
    this.#reasoning.hidden = !reasoning;
    setText(this.#summary, isLive && !content ? "Thinking…" : "Reasoning");
    const isEmpty = state === "done" && !content.trim();
    const ending = isLive ? "" : error || ENDINGS[state] || (isEmpty ? "The reply is empty." : "");
    setText(this.#how, ending);
    this.#ending.hidden = !ending;
    this.#ending.classList.toggle("error", state === "failed");
    this.#carryOn.hidden = !content.trim();
    /** @type {Element[]} */
    const parts = (timings ? figures(timings) : []).map(([text, title]) =>
      element("span", { title }, text),
    );
    if (link) parts.push(element("a", { href: link, target: "_blank", title: trace }, "trace"));
    morph(this.#figures, parts);
  }

  #showText() {
    const { content, reasoning = "" } = this.#message;
    this.#text.update(content, !this.#isLive);
    if (this.#reasoning.open) this.#thoughts.update(reasoning, !this.#isLive || content !== "");
  }

  #openEditor() {
    const message = this.#message;
    const field = element("textarea", { "aria-label": "Edit the message", dir: "auto", rows: "2" });
    const close = () => {
      setChildren(this.element, [this.#body, this.#footer]);
      this.#edit.focus();
    };
    const save = element("button", { class: "primary" }, message.role === "user" ? "Send" : "Save");
    const buttons = element("div", { class: "buttons" }, textButton("Cancel", close), save);
    const form = element("form", { class: "editor" }, field, buttons);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!field.value.trim() && !message.images?.length) return;
      close();
      this.#actions.edit(message, field.value);
    });
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation(); // it would also stop the replies
      close();
    });
    field.value = message.content;
    setChildren(this.element, [form]);
    submitsOnEnter(field);
    growWithText(field)();
    field.focus();
  }
}
