// Where a message is edited. It is open for as long as the edit has a draft.

import { element } from "../shared/dom.js";
import { textButton } from "../shared/icons.js";
import { Attachments } from "./attachments.js";
import { placeOfEdit } from "./drafts.js";
import { growWithText, submitsOnEnter } from "./fields.js";
import { notify } from "./notices.js";

/** @import { Draft, Drafts } from "./drafts.js" */
/** @import { Message } from "./records.js" */

export class Editor {
  field = element("textarea", { "aria-label": "Edit the message", dir: "auto", rows: "2" });
  element = element("form", { class: "editor" }, this.field);
  #setText = growWithText(this.field);
  #drafts;
  #place;
  #save;
  /** @type {Attachments | undefined} */
  #attachments;

  /**
   * @param {Message} message
   * @param {Drafts} drafts
   * @param {(draft: Draft) => boolean} save Returns whether it did.
   * @param {() => void} onCancel
   */
  constructor(message, drafts, save, onCancel) {
    const place = placeOfEdit(message);
    this.#drafts = drafts;
    this.#place = place;
    /** @param {Draft | null} next What this replaces can be had back, as often as need be. */
    const replaceDraft = (next) => {
      const draft = drafts.get(place);
      const undo = { label: "Undo", act: () => replaceDraft(draft) };
      if (drafts.isEdited(message))
        notify(`The edit was ${next ? "replaced" : "cancelled"}.`, undo);
      drafts.change(place, next);
    };
    const cancel = () => {
      replaceDraft(null);
      onCancel();
    };
    this.#save = element("button", { class: "primary" }, message.role === "user" ? "Send" : "Save");
    const buttons = element("div", { class: "buttons" }, textButton("Cancel", cancel), this.#save);
    this.element.append(buttons);
    if (message.role === "user") {
      this.#attachments = new Attachments(drafts, this.field, this.element);
      this.element.prepend(this.#attachments.previews);
      buttons.prepend(this.#attachments.controls);
    }
    submitsOnEnter(this.field);
    this.field.addEventListener("input", () => drafts.change(place, { text: this.field.value }));
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#isReady && save(drafts.get(place))) drafts.change(place, null);
    });
    this.element.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation(); // it would also stop the replies
      cancel();
    });
  }

  get #isReady() {
    const { text, images } = this.#drafts.get(this.#place);
    return (text.trim() !== "" || images.length > 0) && !this.#attachments?.isReading;
  }

  /** @param {boolean | undefined} takesImages */
  update(takesImages) {
    this.#setText(this.#drafts.get(this.#place).text);
    this.#attachments?.show(this.#place, takesImages);
    this.#save.ariaDisabled = String(!this.#isReady);
  }
}
