// Shows growing Markdown. The gateway renders and sanitises it; only the unsettled end of a text is
// sent again, and words that came since are shown at once as plain text.

import { request } from "../shared/api.js";
import { element, morph, setText } from "../shared/dom.js";
import { iconButton } from "../shared/icons.js";
import { sleep } from "../shared/sleep.js";
import { copy } from "./clipboard.js";

/** @typedef {{ settled: string, lines: number, rest: string }} Rendered */

// The gateway's limits.
const MOST_TEXTS = 32;
const MOST_CHARACTERS = 200_000;

const PAUSE_MS = 100;
const RETRY_MS = 2000;
// The pause is also this many times the last round trip, which leaves the cores to the model.
const PAUSE_FACTOR = 4;
const LONGEST_TASK_MS = 6;
const LONGEST_PLAIN_RUN = 600;
const MAY_BE_MARKUP = /[^\p{L}\p{N} ,.'?!]/u;

// The only way in for HTML: the page's security policy refuses any other.
const asHtml = { createHTML: (/** @type {string} */ html) => html };
const policy = /** @type {any} */ (window).trustedTypes?.createPolicy("markdown", asHtml) ?? asHtml;

/** @param {string} html */
function nodesOf(html) {
  const template = element("template");
  template.innerHTML = policy.createHTML(html);
  for (const block of template.content.querySelectorAll("pre, table")) {
    const frame = element("div", { class: block.localName === "pre" ? "code" : "table" });
    if (block.localName === "pre") {
      const language = element("span", {}, block.getAttribute("data-language") ?? "");
      frame.append(element("div", { class: "bar" }, language, iconButton("copy", "Copy the code")));
    }
    block.replaceWith(frame);
    frame.append(block);
  }
  return [...template.content.childNodes];
}

/** @type {Set<Markdown>} */
const waiting = new Set();
let isRendering = false;

async function renderAll() {
  if (isRendering) return;
  isRendering = true;
  await Promise.resolve(); // all that this frame changes goes in one request
  while (waiting.size) {
    const began = performance.now();
    const batch = [...waiting].slice(-MOST_TEXTS);
    const texts = batch.map((view) => view.unsettled());
    for (const view of batch) waiting.delete(view);
    let pauseMs = RETRY_MS;
    try {
      const response = await request("pages/render", { body: { texts }, mayAsk: false });
      const { rendered } = await response.json();
      let painted = performance.now();
      for (const [at, view] of batch.entries()) {
        view.show(texts[at], rendered[at]);
        if (performance.now() - painted < LONGEST_TASK_MS) continue;
        await sleep(0);
        painted = performance.now();
      }
      pauseMs = Math.min(RETRY_MS, Math.max(PAUSE_MS, PAUSE_FACTOR * (performance.now() - began)));
    } catch {
      for (const view of batch) view.wait();
    }
    if (pauseMs === RETRY_MS || batch.length < MOST_TEXTS) await sleep(pauseMs);
  }
  isRendering = false;
}

export class Markdown {
  element = element("div", { class: "markdown" });
  #plain = element("span", { class: "plain" });
  #text = "";
  #isFinal = false;
  #settledLength = 0;
  #settledNodes = 0;
  #renderedLength = 0;
  /** @type {"rendering" | "waiting" | "given up"} */
  #state = "rendering";

  constructor() {
    this.element.addEventListener("click", ({ target }) => {
      const button = target instanceof Element && target.closest("button");
      if (button) copy(button.closest(".code")?.querySelector("code")?.textContent ?? "", button);
    });
  }

  /**
   * @param {string} text It may only grow.
   * @param {boolean} isFinal
   */
  update(text, isFinal) {
    const lines = text.replace(/\r\n?/g, "\n");
    if (lines === this.#text && isFinal === this.#isFinal) return;
    this.#text = lines;
    this.#isFinal = isFinal;
    this.#refresh();
  }

  unsettled() {
    return this.#text.slice(this.#settledLength, this.#settledLength + MOST_CHARACTERS / 2);
  }

  /**
   * @param {string} sent
   * @param {Rendered | null} rendered
   */
  show(sent, rendered) {
    const renderedLength = this.#settledLength + sent.length;
    const isStuck = !rendered?.lines && sent.length === MOST_CHARACTERS / 2;
    this.#state = rendered && !isStuck ? "rendering" : "given up";
    if (rendered) {
      const settled = nodesOf(rendered.settled);
      this.#plain.remove();
      morph(this.element, [...settled, ...nodesOf(rendered.rest)], this.#settledNodes);
      this.#settledNodes += settled.length;
      for (const line of sent.split("\n", rendered.lines)) this.#settledLength += line.length + 1;
      this.#renderedLength = renderedLength;
    }
    waiting.delete(this);
    this.#refresh();
  }

  /** The gateway cannot be reached for now. */
  wait() {
    this.#state = "waiting";
    this.#refresh();
  }

  #refresh() {
    const rendered = this.#text.slice(0, this.#renderedLength);
    const fresh = this.#text.slice(this.#renderedLength);
    const atLineStart = !rendered.slice(rendered.lastIndexOf("\n") + 1).trim();
    if (this.#state !== "rendering" || !rendered.trim()) this.#showPlain(fresh, this.element);
    else {
      const ends = this.element.lastElementChild?.querySelectorAll("p, li, th, td, .line");
      const end = ends?.[ends.length - 1] ?? this.element.lastElementChild ?? this.element;
      const isInCode = end.className === "line" && !/(```|~~~)\s*$/.test(rendered.slice(-20));
      if (isInCode) {
        const code = (fresh && rendered.endsWith("\n") ? "\n" : "") + fresh;
        this.#showPlain(code.split(/\n *(?:```|~~~)/, 1)[0], end);
      } else {
        // A new line may begin any kind of block, so it waits for the gateway.
        const words = atLineStart ? "" : fresh.split("\n", 1)[0];
        this.#showPlain(words && (rendered.endsWith(" ") ? " " : "") + words, end);
      }
    }
    const isDue =
      this.#isFinal || atLineStart || fresh.length > LONGEST_PLAIN_RUN || MAY_BE_MARKUP.test(fresh);
    if (fresh && isDue && this.#state !== "given up") {
      waiting.add(this);
      renderAll();
    }
    this.element.ariaBusy = String(!this.#isFinal || (fresh !== "" && this.#state === "rendering"));
  }

  /**
   * @param {string} text
   * @param {Element} holder
   */
  #showPlain(text, holder) {
    setText(this.#plain, text);
    if (!text) this.#plain.remove();
    else if (holder !== this.#plain && this.#plain.parentNode !== holder)
      holder.append(this.#plain);
  }
}
