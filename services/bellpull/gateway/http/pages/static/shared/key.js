// The API key, and the dialog that asks for it.

import { element } from "./dom.js";
import { textButton } from "./icons.js";
import { Stored } from "./stored.js";

export const apiKey = new Stored("key.v1");

/** @type {Promise<boolean> | undefined} */
let asking;

/** Resolves to whether a key was given. Requests that are refused together share one dialog. */
export function askForKey() {
  asking ??= showDialog().finally(() => {
    asking = undefined;
  });
  return asking;
}

/** @returns {Promise<boolean>} */
function showDialog() {
  const input = element("input", {
    type: "password",
    required: "",
    autocomplete: "off",
    pattern: "\\s*[!-~][ -~]*\\s*",
    title: "A key has only ASCII letters, digits and punctuation.",
  });
  const cancel = textButton("Cancel", () => dialog.close());
  const submit = element("button", { class: "primary", value: "given" }, "Continue");
  const form = element(
    "form",
    { method: "dialog" },
    element("h2", { id: "key-title" }, "This server needs an API key"),
    apiKey.get()
      ? element("p", { class: "error", role: "alert" }, "That key was not accepted.")
      : element("p", { class: "muted" }, "It is kept in this browser, and sent only here."),
    element("label", {}, "API key", input),
    element("div", { class: "buttons" }, cancel, submit),
  );
  const dialog = element("dialog", { "aria-labelledby": "key-title" }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      const isGiven = dialog.returnValue === "given";
      if (isGiven) apiKey.set(input.value.trim().replace(/^Bearer\s+/i, ""));
      dialog.remove();
      resolve(isGiven);
    });
  });
}
