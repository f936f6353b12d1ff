// One turn of a chat: the messages that share a parent, one at a time or side by side.

import { cached, element, setChildren } from "../shared/dom.js";
import { icon, iconButton, textButton } from "../shared/icons.js";
import { MessageView } from "./message.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Message } from "./records.js" */
/**
 * @typedef {import("./message.js").Actions & {
 *   choose: (message: Message, turn: Turn) => void,
 *   compose: () => void,
 * }} Actions
 */

const SWIPE_PX = 60;

export class Turn {
  #conversation;
  #actions;
  #chosen;
  #isComparing = false;
  #previous = iconButton("left", "Previous", () => this.step(-1));
  #next = iconButton("right", "Next", () => this.step(1));
  #numbers = element("div", { class: "numbers" });
  #compare = textButton(
    "Side by side",
    () => this.#setComparing(!this.#isComparing),
    "quiet compare",
  );
  #pager = element(
    "div",
    { class: "pager", role: "group" },
    this.#previous,
    this.#numbers,
    this.#next,
  );
  #cards = element("div", { class: "cards" });
  /** @type {Map<Message, Card>} */
  #known = new Map();

  /**
   * @param {Conversation} conversation
   * @param {Message} chosen
   * @param {Actions} actions
   */
  constructor(conversation, chosen, actions) {
    this.#conversation = conversation;
    this.#chosen = chosen;
    this.#actions = actions;
    this.element = element("div", { class: `turn ${chosen.role}` }, this.#pager, this.#cards);
    this.#pager.ariaLabel = chosen.role === "user" ? "Versions" : "Replies";
    this.#compare.prepend(icon("columns"));
    if (chosen.role === "assistant") this.#pager.append(this.#compare);
    this.#swipeOnTouch();
  }

  get isComparing() {
    return this.#isComparing;
  }

  get #siblings() {
    return this.#conversation.children(this.#chosen.parent);
  }

  /** @param {number} by */
  step(by) {
    const other = this.#siblings[this.#siblings.indexOf(this.#chosen) + by];
    if (other) this.#choose(other);
  }

  /** @param {Message} message */
  #choose(message) {
    const hadFocus = this.#cards.contains(document.activeElement);
    this.#actions.choose(message, this);
    this.update(message);
    if (hadFocus) this.#known.get(message)?.number.focus({ preventScroll: true });
  }

  /** @param {boolean} isComparing */
  #setComparing(isComparing) {
    this.#isComparing = isComparing;
    this.#choose(this.#chosen);
    this.element.scrollIntoView({ block: "nearest" });
  }

  #swipeOnTouch() {
    let startX = Number.NaN;
    // Scrolling, of the page or of wide code, cancels the pointer before it comes up.
    this.#cards.addEventListener("pointerdown", (event) => {
      startX = event.pointerType === "touch" && !this.#isComparing ? event.clientX : Number.NaN;
    });
    this.#cards.addEventListener("pointerup", (event) => {
      const moved = event.clientX - startX;
      if (Math.abs(moved) > SWIPE_PX) this.step(moved < 0 ? 1 : -1);
    });
  }

  /**
   * @param {Message} message
   * @param {number} place
   */
  #card(message, place) {
    const card = cached(this.#known, message, () => {
      const pick = () => {
        this.#isComparing = false;
        this.#choose(message);
        this.#actions.compose();
      };
      return new Card(new MessageView(message, this.#actions), () => this.#choose(message), pick);
    });
    card.setPlace(place);
    return card;
  }

  /** @param {Message} chosen */
  update(chosen) {
    const hasMoved = chosen !== this.#chosen;
    this.#chosen = chosen;
    const conversation = this.#conversation;
    const siblings = this.#siblings;
    const cards = siblings.map((message, at) => this.#card(message, at + 1));
    const shown = [];
    for (const [at, message] of siblings.entries()) {
      const isLive = conversation.live.has(message);
      if (this.#isComparing || message === chosen) {
        conversation.see(message);
        cards[at].view.update(isLive);
        shown.push(cards[at].element);
      }
      cards[at].setState(message === chosen, isLive, conversation.isSeen(message));
    }
    setChildren(this.#cards, shown);
    setChildren(
      this.#numbers,
      cards.map((card) => card.number),
    );
    this.#cards.style.setProperty("--count", String(shown.length));
    this.#pager.hidden = siblings.length < 2;
    // Not `disabled`, which would take the keyboard's focus away.
    this.#previous.ariaDisabled = String(chosen === siblings[0]);
    this.#next.ariaDisabled = String(chosen === siblings.at(-1));
    this.#compare.ariaPressed = String(this.#isComparing);
    this.element.classList.toggle("comparing", this.#isComparing);
    if (hasMoved) {
      const { number, element: card } = cards[siblings.indexOf(chosen)];
      this.#numbers.scrollLeft = number.offsetLeft - this.#numbers.clientWidth / 2;
      this.#cards.scrollLeft = card.offsetLeft;
    }
  }
}

/** A message, its number in the pager, and the heading that it has side by side. */
class Card {
  #title = element("span");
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
    const heading = element("header", {}, this.#title, textButton("Continue from this", pick));
    this.element = element("div", { class: "card" }, heading, view.element);
  }

  /** @param {number} place */
  setPlace(place) {
    if (place === this.#place) return;
    this.#place = place;
    this.number.textContent = String(place);
    this.#title.textContent = `Reply ${place}`;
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
