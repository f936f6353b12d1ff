// The images of a draft: picked, pasted or dropped, shown small, and removed.

import { element } from "../shared/dom.js";
import { reason } from "../shared/format.js";
import { iconButton } from "../shared/icons.js";
import { focusField } from "./fields.js";
import { readImage } from "./images.js";
import { notify } from "./notices.js";

/** @import { Drafts } from "./drafts.js" */

const MOST_IMAGES = 8;

export class Attachments {
  previews = element("div", { class: "previews" });
  #picker = element("input", { type: "file", accept: "image/*", multiple: "", hidden: "" });
  #attach = iconButton("image", "Attach images", () => this.#picker.click());
  controls = element("span", { class: "attach" }, this.#attach, this.#picker);
  #drafts;
  #field;
  #place = "";
  /** @type {boolean | undefined} */
  #takesImages;
  /** @type {string[]} */
  #shown = [];
  #reading = 0;

  /**
   * @param {Drafts} drafts
   * @param {HTMLTextAreaElement} field It takes what is pasted.
   * @param {HTMLElement} zone It takes what is dropped.
   */
  constructor(drafts, field, zone) {
    this.#drafts = drafts;
    this.#field = field;
    this.#picker.addEventListener("change", () => {
      this.#add([...(this.#picker.files ?? [])]);
      this.#picker.value = "";
    });
    field.addEventListener("paste", (event) => {
      const data = event.clipboardData;
      // Office programs put a picture of the text beside the text.
      if (!data?.files.length || (data.getData("text/plain") && data.getData("text/html"))) return;
      event.preventDefault();
      this.#add([...data.files]);
    });
    for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
      zone.addEventListener(type, (event) => {
        if (!event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault(); // or the browser would leave the page for the file
        event.stopPropagation(); // an editor lies within the composer's zone
        field.form?.classList.toggle("dropping", type === "dragover" && !this.#attach.hidden);
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  /** Until it is false, the draft lacks an image that the user has given. */
  get isReading() {
    return this.#reading > 0;
  }

  /**
   * @param {string} place
   * @param {boolean | undefined} takesImages Undefined while the model is not known.
   */
  show(place, takesImages) {
    this.#place = place;
    this.#takesImages = takesImages;
    this.#attach.hidden = !takesImages;
    const { images } = this.#drafts.get(place);
    if (images === this.#shown) return;
    this.#shown = images;
    const previews = images.map((src, at) => {
      const remove = () => {
        this.#drafts.change(this.#place, { images: images.toSpliced(at, 1) });
        focusField(this.#field);
      };
      const preview = element("img", { src, alt: `Image ${at + 1}` });
      return element("div", {}, preview, iconButton("close", `Remove image ${at + 1}`, remove));
    });
    this.previews.replaceChildren(...previews);
  }

  /** @param {File[]} files */
  async #add(files) {
    if (this.#takesImages === false) return notify("This model does not take images or files.");
    const place = this.#place; // another chat may be open by the time they are read
    this.#reading += 1;
    this.#drafts.onChange();
    for (const file of files) {
      try {
        const image = await readImage(file);
        if (this.#drafts.isCancelledEdit(place)) break;
        const { images } = this.#drafts.get(place);
        if (images.length >= MOST_IMAGES) {
          notify(`A message takes ${MOST_IMAGES} images; send the rest in another.`);
          break;
        }
        this.#drafts.change(place, { images: [...images, image] });
      } catch (error) {
        notify(reason(error));
      }
    }
    this.#reading -= 1;
    this.#drafts.onChange();
  }
}
