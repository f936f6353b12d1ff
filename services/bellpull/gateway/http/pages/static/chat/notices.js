// Short messages above the composer, and words for screen readers.

import { byId, element } from "../shared/dom.js";
import { iconButton, textButton } from "../shared/icons.js";
import { focusField } from "./fields.js";

const SHOWN_MS = 12_000;
// Undo is all that can bring a chat back, and by keyboard it may be many stops away.
const OFFERED_MS = 60_000;

/**
 * @param {string} text
 * @param {{ label: string, act: () => void }} [action]
 */
export function notify(text, action) {
  const notice = element("div", { class: "notice" }, element("span", {}, text));
  const close = () => {
    if (notice.contains(document.activeElement)) focusField(byId("message", HTMLTextAreaElement));
    notice.remove();
  };
  if (action) {
    const act = () => {
      close();
      action.act();
    };
    notice.append(textButton(action.label, act));
  }
  notice.append(iconButton("close", "Dismiss", close));
  byId("notices", HTMLElement).append(notice);
  setTimeout(close, action ? OFFERED_MS : SHOWN_MS);
}

/** @param {string} text */
export function announce(text) {
  byId("announcer", HTMLElement).replaceChildren(element("p", {}, text));
}
