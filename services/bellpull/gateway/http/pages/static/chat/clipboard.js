// Copies text, and shows on the button that it did.

import { element } from "../shared/dom.js";
import { icon } from "../shared/icons.js";

const SHOWN_MS = 1200;

/**
 * @param {string} text
 * @param {HTMLElement} button
 */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page on plain HTTP, as on a home network, has no `navigator.clipboard`.
    const holder = element("textarea", { class: "unseen", readonly: "" }, text);
    document.body.append(holder);
    holder.select();
    const isCopied = document.execCommand("copy");
    holder.remove();
    button.focus();
    if (!isCopied) return;
  }
  button.replaceChildren(icon("check"));
  setTimeout(() => button.replaceChildren(icon("copy")), SHOWN_MS);
}
