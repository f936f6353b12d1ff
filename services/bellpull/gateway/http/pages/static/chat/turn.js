// One turn of a chat: the messages that share a parent, one at a time or side by side.

import { cached, element, setChildren, setText } from "../shared/dom.js";
import { icon, iconButton, textButton } from "../shared/icons.js";
import { Card } from "./card.js";
import { MessageView } from "./message.js";

/** @import { Actions } from "./actions.js" */
/** @import { Situation } from "./message.js" */
/** @import { Omission } from "./prompt.js" */
/** @import { Message } from "./records.js" */

const SWIPE_PX = 60;
const OMISSIONS = {
  old: "",
  refused: "Not sent with later messages, as it got no reply.",
  images: "Its images are not sent, as this model takes none.",
};

export class Turn {
  isComparing = false;
  #actions;
  #reveal;
  #chosen;
  /** @type {Situation & { omission?: Omission }} */
  #situation = { hasEarlier: false };
  #previous = iconButton("left", "Previous", () => this.step(-1));
  #next = iconButton("right", "Next", () => this.step(1));
  #numbers = element("div", { class: "numbers" });
  #compare = textButton(
    "Side by side",
    () => this.#setComparing(!this.isComparing),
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
  #note = element("p", { class: "omission" });
  /** @type {Map<Message, Card>} */
  #known = new Map();

  /**
   * @param {Message} chosen
   * @param {Actions} actions
   * @param {(message: Message, turn: Turn) => void} reveal
   */
  constructor(chosen, actions, reveal) {
    this.#chosen = chosen;
    this.#actions = actions;
    this.#reveal = reveal;
    const parts = [this.#pager, this.#cards, this.#note];
    this.element = element("div", { class: `turn ${chosen.role}` }, ...parts);
    this.#previous.dataset.repeats = this.#next.dataset.repeats = "";
    this.#pager.ariaLabel = chosen.role === "user" ? "Versions" : "Replies";
    this.#compare.prepend(icon("columns"));
    if (chosen.role === "assistant") this.#pager.append(this.#compare);
    this.#swipeOnTouch();
    this.#chooseByScrolling();
  }

  get #siblings() {
    return this.#actions.conversation.children(this.#chosen.parent);
  }

  /** @param {number} by */
  step(by) {
    const other = this.#siblings[this.#siblings.indexOf(this.#chosen) + by];
    if (other) this.#choose(other);
  }

  /** @param {Message} message */
  #choose(message) {
    const hadFocus = this.#cards.contains(document.activeElement);
    this.#actions.conversation.choose(message);
    this.#reveal(message, this);
    this.update(message, this.#situation);
    if (hadFocus) this.#known.get(message)?.number.focus({ preventScroll: true });
  }

  /** @param {boolean} isComparing */
  #setComparing(isComparing) {
    this.isComparing = isComparing;
    this.#choose(this.#chosen);
    this.#scrollToChosen();
    this.element.scrollIntoView({ block: "nearest" });
  }

  #swipeOnTouch() {
    let startX = Number.NaN;
    // Scrolling, of the page or of wide code, cancels the pointer before it comes up.
    this.#cards.addEventListener("pointerdown", (event) => {
      startX = event.pointerType === "touch" && !this.isComparing ? event.clientX : Number.NaN;
    });
    this.#cards.addEventListener("pointerup", (event) => {
      const moved = event.clientX - startX;
      if (Math.abs(moved) > SWIPE_PX) this.step(moved < 0 ? 1 : -1);
    });
  }

  /** On a narrow screen, replies side by side scroll sideways. The one in view is the chosen one. */
  #chooseByScrolling() {
    const cards = this.#cards;
    let width = 0;
    cards.addEventListener("scroll", () => {
      const { scrollLeft, scrollWidth, clientWidth } = cards;
      // A new width moves the cards too, and that is not the reader's choice.
      if (!this.isComparing || scrollWidth <= clientWidth || clientWidth !== width) return;
      const share = scrollLeft / (scrollWidth - clientWidth);
      const inView = this.#siblings[Math.round(share * (this.#siblings.length - 1))];
      if (!inView || inView === this.#chosen) return;
      this.#chosen = inView; // so that `update` does not scroll under the reader's finger
      this.#actions.conversation.choose(inView);
    });
    new ResizeObserver(() => {
      if (cards.clientWidth !== width) {
        this.#markInView();
        this.#scrollToChosen();
      }
      width = cards.clientWidth;
    }).observe(cards);
  }

  /** Of cards that scroll, only the chosen one is seen, and Tab must not scroll to another. */
  #markInView() {
    const { conversation } = this.#actions;
    const showsAll = this.isComparing && this.#cards.scrollWidth <= this.#cards.clientWidth;
    for (const [message, card] of this.#known) {
      const isChosen = message === this.#chosen;
      if (isChosen || showsAll) conversation.see(message);
      card.element.inert = !isChosen && !showsAll;
      card.setState(isChosen, conversation.live.has(message), conversation.isSeen(message));
    }
  }

  #scrollToChosen() {
    const card = this.#known.get(this.#chosen);
    if (!card) return;
    this.#numbers.scrollLeft = card.number.offsetLeft - this.#numbers.clientWidth / 2;
    this.#cards.scrollLeft = card.element.offsetLeft;
  }

  /**
   * @param {Message} message
   * @param {number} place
   */
  #card(message, place) {
    const card = cached(this.#known, message, () => {
      const pick = () => {
        this.isComparing = false;
        this.#choose(message);
        this.#actions.compose();
      };
      return new Card(new MessageView(message, this.#actions), () => this.#choose(message), pick);
    });
    card.setPlace(place);
    return card;
  }

  /**
   * @param {Message} chosen
   * @param {Situation & { omission?: Omission }} situation
   */
  update(chosen, situation) {
    const hasMoved = chosen !== this.#chosen;
    this.#chosen = chosen;
    this.#situation = situation;
    const { conversation } = this.#actions;
    const siblings = this.#siblings;
    const cards = siblings.map((message, at) => this.#card(message, at + 1));
    const shown = [];
    for (const [at, message] of siblings.entries()) {
      if (!this.isComparing && message !== chosen) continue;
      cards[at].view.update(conversation.live.has(message), situation);
      shown.push(cards[at].element);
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
    this.#compare.ariaPressed = String(this.isComparing);
    this.element.classList.toggle("comparing", this.isComparing);
    const { omission } = situation;
    this.element.dataset.omission = omission ?? "";
    setText(this.#note, omission ? OMISSIONS[omission] : "");
    this.#markInView();
    if (hasMoved) this.#scrollToChosen();
  }
}
