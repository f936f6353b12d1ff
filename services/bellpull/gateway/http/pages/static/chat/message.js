// One message on the page: its text, how it ended, its figures and its buttons.

import { element, morph, setChildren, setText } from "../shared/dom.js";
import { counted, number, percent } from "../shared/format.js";
import { iconButton } from "../shared/icons.js";
import { jaegerLink } from "../shared/traces.js";
import { copy } from "./clipboard.js";
import { draftOf, placeOfEdit } from "./drafts.js";
import { Editor } from "./editor.js";
import { Ending } from "./ending.js";
import { Markdown } from "./markdown.js";

/** @import { Actions } from "./actions.js" */
/** @import { Message } from "./records.js" */
/**
 * @typedef {object} Situation
 * @property {boolean} hasEarlier Whether more is sent than the message that this one answers.
 * @property {string} [model] The chat's, now.
 * @property {boolean} [takesImages]
 */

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
  #ending;
  /** @type {Editor | undefined} */
  #editor;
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
    this.#ending = new Ending(message, actions);
    const isReply = message.role === "assistant";
    const copying = iconButton("copy", "Copy", () => copy(message.content, copying));
    this.#footer.append(copying, this.#edit);
    if (isReply) {
      const again = iconButton("regenerate", "Regenerate", () => actions.regenerate(message));
      this.#footer.append(again, this.#figures);
      this.#body.append(this.#reasoning, this.#text.element, this.#ending.element);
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

  /**
   * @param {boolean} isLive
   * @param {Situation} situation
   */
  update(isLive, situation) {
    this.#showEditor()?.update(situation.takesImages);
    if (this.#message.role === "user") return;
    this.#ending.update(isLive, situation);
    const { state, content, reasoning = "", model, trace = "", timings } = this.#message;
    const link = trace && (jaegerLink(trace) || `monitor#${encodeURIComponent(trace)}`);
    const shown = [isLive, state, content.length, reasoning.length, link].join();
    if (shown === this.#shown) return;
    this.#shown = shown;
    this.#isLive = isLive;
    this.#showText();
    this.element.classList.toggle("live", isLive);
    this.#edit.disabled = isLive;
    this.#reasoning.hidden = !reasoning;
    setText(this.#summary, isLive && !content ? "Thinking…" : "Reasoning");
    /** @type {Element[]} */
    const parts = (timings ? figures(timings) : []).map(([text, title]) =>
      element("span", { title }, text),
    );
    if (model && (content || reasoning)) parts.unshift(element("span", { title: "Model" }, model));
    if (link) parts.push(element("a", { href: link, target: "_blank", title: trace }, "trace"));
    morph(this.#figures, parts);
  }

  #showText() {
    const { content, reasoning = "" } = this.#message;
    this.#text.update(content, !this.#isLive);
    if (this.#reasoning.open) this.#thoughts.update(reasoning, !this.#isLive || content !== "");
  }

  /** Returns the editor, if it is open. */
  #showEditor() {
    const [message, actions] = [this.#message, this.#actions];
    const onCancel = () => {
      this.#showEditor();
      this.#edit.focus();
    };
    const isOpen = actions.drafts.has(placeOfEdit(message));
    if (!isOpen) this.#editor = undefined;
    else
      this.#editor ??= new Editor(
        message,
        actions.drafts,
        (draft) => actions.edit(message, draft),
        onCancel,
      );
    setChildren(this.element, this.#editor ? [this.#editor.element] : [this.#body, this.#footer]);
    return this.#editor;
  }

  #openEditor() {
    this.#actions.drafts.change(placeOfEdit(this.#message), draftOf(this.#message));
    const editor = this.#showEditor();
    editor?.update(this.#actions.scope.takesImages);
    editor?.field.focus();
  }
}
