// Where a chat's next message is written.

import { byId, setText } from "../shared/dom.js";
import { Attachments } from "./attachments.js";
import { focusField, growWithText, submitsOnEnter } from "./fields.js";

/** @import { Draft, Drafts } from "./drafts.js" */
/**
 * @typedef {object} State
 * @property {string} place Of its draft.
 * @property {boolean} isStreaming
 * @property {boolean} mustWait For the reply that the message would follow.
 * @property {boolean | undefined} takesImages
 * @property {string} obstacle Why it cannot be sent as it is shown.
 */

export class Composer {
  field = byId("message", HTMLTextAreaElement);
  #send = byId("send", HTMLButtonElement);
  #stop = byId("stop", HTMLButtonElement);
  #obstacle = byId("obstacle", HTMLElement);
  #setText = growWithText(this.field);
  #drafts;
  #attachments;
  #place = "";

  /**
   * @param {Drafts} drafts
   * @param {(draft: Draft) => void} send
   * @param {() => void} stop
   */
  constructor(drafts, send, stop) {
    this.#drafts = drafts;
    this.#attachments = new Attachments(drafts, this.field, document.body);
    this.field.before(this.#attachments.previews);
    byId("count", HTMLElement).before(this.#attachments.controls);
    submitsOnEnter(this.field);
    this.field.addEventListener("input", () => {
      drafts.change(this.#place, { text: this.field.value });
    });
    byId("composer", HTMLFormElement).addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#send.disabled) return;
      const place = this.#place;
      send(drafts.get(place));
      drafts.change(place, null);
      this.focus();
    });
    this.#stop.addEventListener("click", () => {
      stop();
      this.focus();
    });
  }

  focus() {
    focusField(this.field);
  }

  /** @param {State} state */
  update({ place, isStreaming, mustWait, takesImages, obstacle }) {
    const { text, images } = this.#drafts.get(place);
    this.#place = place;
    this.#setText(text);
    this.#attachments.show(place, takesImages);
    const isEmpty = !text.trim() && !images.length;
    setText(this.#obstacle, isEmpty ? "" : obstacle);
    if (!isStreaming && document.activeElement === this.#stop) this.focus();
    this.#stop.hidden = !isStreaming;
    this.#send.hidden = mustWait;
    this.#send.disabled = isEmpty || mustWait || obstacle !== "" || this.#attachments.isReading;
  }
}
