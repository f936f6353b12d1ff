// A message, its number in the pager, and the heading that it has side by side.

import { element } from "../shared/dom.js";
import { textButton } from "../shared/icons.js";

/** @import { MessageView } from "./message.js" */

export class Card {
  #name = element("span");
  #place = 0;
  #state = "";

  /**
   * @param {MessageView} view
   * @param {() => void} choose
   * @param {() => void} pick
   */
  constructor(view, choose, pick) {
    this.view = view;
    this.number = textButton("", choose, "quiet number");
    const title = element("span", {}, this.#name, element("span", { class: "mark" }, ", chosen"));
    const heading = element("header", {}, title, textButton("Continue from this", pick));
    this.element = element("div", { class: "card" }, heading, view.element);
  }

  /** @param {number} place */
  setPlace(place) {
    if (place === this.#place) return;
    this.#place = place;
    this.number.textContent = String(place);
    this.#name.textContent = `Reply ${place}`;
  }

  /**
   * @param {boolean} isChosen
   * @param {boolean} isLive
   * @param {boolean} isSeen
   */
  setState(isChosen, isLive, isSeen) {
    const state = [isChosen, isLive, isSeen].join();
    if (state === this.#state) return;
    this.#state = state;
    this.number.ariaCurrent = String(isChosen);
    this.number.dataset.state = isLive ? "live" : isSeen ? "seen" : "unseen";
    this.number.title = isLive ? "Still being written" : isSeen ? "" : "Not seen yet";
    this.element.classList.toggle("chosen", isChosen);
  }
}
