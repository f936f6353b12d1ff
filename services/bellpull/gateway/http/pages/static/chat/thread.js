// The shown path of a conversation, which scrolls along with a reply until the reader scrolls away.

import { byId, cached, setChildren } from "../shared/dom.js";
import { Turn } from "./turn.js";

/** @import { Conversation } from "./conversation.js" */
/** @import { Actions } from "./turn.js" */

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
  /** @type {Conversation | undefined} */
  #conversation;
  #actions;
  #isFollowing = true;
  #lastTop = 0;

  /** @param {Omit<Actions, "choose">} actions */
  constructor(actions) {
    /** @type {Actions} */
    this.#actions = {
      ...actions,
      /** @type {Actions["choose"]} */
      choose: (message, turn) => {
        this.#conversation?.choose(message);
        this.#isFollowing = false;
        const above = turn.element.offsetTop - this.#scroller.scrollTop;
        if (above < 0) this.#scroller.scrollTop += above;
        requestAnimationFrame(() => {
          const isLive = this.#conversation?.live.has(message) === true;
          this.#isFollowing ||= isLive && !turn.isComparing && this.#isNearEnd();
        });
      },
    };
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
    this.#jump.addEventListener("click", () => this.follow());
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

  /** @param {Conversation} conversation */
  show(conversation) {
    if (conversation !== this.#conversation) {
      this.#conversation = conversation;
      this.#turns.clear();
      this.#isFollowing = true;
    }
    this.#shown = conversation.path().map((message) => {
      const make = () => new Turn(conversation, message, this.#actions);
      const turn = cached(this.#turns, message.parent, make);
      turn.update(message);
      return turn;
    });
    setChildren(
      this.#list,
      this.#shown.map((turn) => turn.element),
    );
    this.#welcome.hidden = this.#shown.length > 0;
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
