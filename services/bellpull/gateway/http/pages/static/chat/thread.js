// The shown path of a conversation, which scrolls along with a reply until the reader scrolls away.

import { byId, cached, element, setChildren } from "../shared/dom.js";
import { textButton } from "../shared/icons.js";
import { omissions } from "./prompt.js";
import { Turn } from "./turn.js";

/** @import { Actions } from "./actions.js" */
/** @import { Message } from "./records.js" */

const NEAR_END_PX = 40;

export class Thread {
  #scroller = byId("scroller", HTMLElement);
  #list = byId("thread", HTMLElement);
  #welcome = byId("welcome", HTMLElement);
  #jump = byId("jump", HTMLButtonElement);
  /** @type {Map<string, Turn>} By the parent of their messages. */
  #turns = new Map();
  /** @type {Turn[]} */
  #shown = [];
  /** @type {Actions | undefined} Those of the chat that is shown. */
  #actions;
  #cut = element(
    "p",
    { class: "cut" },
    element("span", {}, "The messages above are left out, to make room in the context."),
    textButton("Send them again", () => {
      this.#actions?.conversation.set({ leftOut: undefined });
      this.#actions?.compose();
    }),
  );
  #isFollowing = true;
  #lastTop = 0;

  constructor() {
    this.#scroller.addEventListener("scroll", () => {
      const top = this.#scroller.scrollTop;
      if (this.#isNearEnd() && top > this.#lastTop) this.#isFollowing = true;
      else if (top < this.#lastTop && !this.#isNearEnd(2)) this.#isFollowing = false;
      this.#lastTop = top;
      this.#jump.hidden = this.#isFollowing || this.#isNearEnd();
    });
    const sizes = new ResizeObserver(() => {
      if (this.#isFollowing) this.follow();
      else this.#jump.hidden = this.#isNearEnd();
    });
    sizes.observe(this.#list);
    sizes.observe(this.#scroller);
    this.#jump.addEventListener("click", () => {
      this.#actions?.compose(); // the button hides, and the focus would be nowhere
      this.follow();
    });
  }

  #isNearEnd(pixels = NEAR_END_PX) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight < pixels;
  }

  follow() {
    this.#isFollowing = this.#jump.hidden = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
  }

  /**
   * The reader has picked a message, and will want to read it from its start.
   * @param {Message} message
   * @param {Turn} turn
   */
  #reveal(message, turn) {
    this.#isFollowing = false;
    const above = turn.element.offsetTop - this.#scroller.scrollTop;
    if (above < 0) this.#scroller.scrollTop += above;
    requestAnimationFrame(() => {
      const isLive = this.#actions?.conversation.live.has(message) === true;
      this.#isFollowing ||= isLive && !turn.isComparing && this.#isNearEnd();
    });
  }

  /** @param {Actions} actions */
  show(actions) {
    if (actions !== this.#actions) {
      this.#actions = actions;
      this.#turns.clear();
      this.#isFollowing = true;
    }
    const { scope } = actions;
    const path = actions.conversation.path();
    const omitted = omissions(path, scope);
    const firstSent = omitted.lastIndexOf("old") + 1;
    this.#shown = path.map((message, at) => {
      const make = () => new Turn(message, actions, (...picked) => this.#reveal(...picked));
      const turn = cached(this.#turns, message.parent, make);
      turn.update(message, { ...scope, omission: omitted[at], hasEarlier: at > firstSent + 1 });
      return turn;
    });
    /** @type {Element[]} */
    const parts = this.#shown.map((turn) => turn.element);
    setChildren(this.#list, firstSent ? parts.toSpliced(firstSent, 0, this.#cut) : parts);
    this.#welcome.hidden = this.#shown.length > 0;
  }

  /** So that only the replies which a new message follows are shown. */
  stopComparing() {
    for (const turn of this.#shown) turn.isComparing = false;
  }

  /**
   * Swipes the turn that has the focus, or else the last one.
   * @param {number} by
   */
  step(by) {
    const focused = this.#shown.find((turn) => turn.element.contains(document.activeElement));
    (focused ?? this.#shown.at(-1))?.step(by);
  }
}
