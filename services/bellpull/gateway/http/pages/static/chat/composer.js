// Where a message is written, with its images.

import { byId, element } from "../shared/dom.js";
import { reason } from "../shared/format.js";
import { iconButton } from "../shared/icons.js";
import { Stored } from "../shared/stored.js";
import { growWithText, hasKeyboard, submitsOnEnter } from "./fields.js";
import { readImage } from "./images.js";
import { notify } from "./notices.js";

const MOST_IMAGES = 8;

export class Composer {
  field = byId("message", HTMLTextAreaElement);
  #form = byId("composer", HTMLFormElement);
  #send = byId("send", HTMLButtonElement);
  #stop = byId("stop", HTMLButtonElement);
  #attach = byId("attach", HTMLButtonElement);
  #previews = byId("previews", HTMLElement);
  #fit = growWithText(this.field);
  #draft = new Stored("draft.v1", "sessionStorage");
  /** @type {string[]} */
  #images = [];
  #reading = 0;
  #mustWait = false;

  /**
   * @param {(text: string, images: string[]) => void} send
   * @param {() => void} stop
   */
  constructor(send, stop) {
    submitsOnEnter(this.field);
    this.field.value ||= this.#draft.get();
    this.field.addEventListener("input", () => this.#changed());
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#send.disabled) return;
      send(this.field.value, this.#images);
      this.field.value = "";
      this.#setImages([]);
      this.focus();
    });
    this.#stop.addEventListener("click", () => {
      stop();
      this.focus();
    });
    this.#takeFiles();
    this.#setImages([]);
  }

  /** Not on a phone, where the keyboard would cover the reply. */
  focus() {
    if (hasKeyboard.matches) this.field.focus();
  }

  /**
   * @param {{ isStreaming: boolean, mustWait: boolean, takesImages: boolean }} state
   */
  update({ isStreaming, mustWait, takesImages }) {
    this.#mustWait = this.#send.hidden = mustWait;
    this.#stop.hidden = !isStreaming;
    this.#attach.hidden = !takesImages;
    this.#enable();
  }

  #changed() {
    this.#draft.set(this.field.value);
    this.#enable();
  }

  #enable() {
    const isEmpty = !this.field.value.trim() && !this.#images.length;
    this.#send.disabled = isEmpty || this.#mustWait || this.#reading > 0;
  }

  #takeFiles() {
    const picker = byId("image-files", HTMLInputElement);
    this.#attach.addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add([...(picker.files ?? [])]);
      picker.value = "";
    });
    this.field.addEventListener("paste", (event) => {
      const data = event.clipboardData;
      // Office programs put a picture of the text beside the text.
      if (!data?.files.length || (data.getData("text/plain") && data.getData("text/html"))) return;
      event.preventDefault();
      this.#add([...data.files]);
    });
    for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault(); // or the browser would leave the page for the file
        this.#form.classList.toggle("dropping", type === "dragover" && !this.#attach.hidden);
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  /** @param {File[]} files */
  async #add(files) {
    if (this.#attach.hidden) return notify("This model does not take images or files.");
    this.#reading += 1;
    this.#enable();
    for (const file of files) {
      if (this.#images.length >= MOST_IMAGES) {
        notify(`A message takes ${MOST_IMAGES} images; send the rest in another.`);
        break;
      }
      try {
        const image = await readImage(file);
        this.#setImages([...this.#images, image]);
      } catch (error) {
        notify(reason(error));
      }
    }
    this.#reading -= 1;
    this.#enable();
  }

  /** @param {string[]} images */
  #setImages(images) {
    this.#images = images;
    const previews = images.map((src, at) => {
      const remove = () => {
        this.#setImages(images.filter((_, other) => other !== at));
        this.focus();
      };
      const preview = element("img", { src, alt: `Image ${at + 1}` });
      return element("div", {}, preview, iconButton("close", `Remove image ${at + 1}`, remove));
    });
    this.#previews.replaceChildren(...previews);
    this.#fit();
    this.#changed();
  }
}
