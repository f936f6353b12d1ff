// Line icons on a grid of 24, and buttons that show one.

import { element, svg } from "./dom.js";

const PATHS = {
  check: "M5 13l4 4L19 7",
  close: "M6 6l12 12M18 6L6 18",
  columns: "M4 5h6v14H4zM14 5h6v14h-6z",
  copy: "M9 9h11v11H9zM15 6V4H4v11h2",
  down: "M12 5v14M6 13l6 6 6-6",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
  image: "M4 5h16v14H4zM4 16l5-5 5 5 2-2 4 4M15.5 9h.01",
  left: "M14 6l-6 6 6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  regenerate: "M20 12a8 8 0 1 1-2.5-5.8L20 9M20 4v5h-5",
  right: "M10 6l6 6-6 6",
  send: "M12 19V5M6 11l6-6 6 6",
  sliders: "M4 8h8M18 8h2M4 16h2M12 16h8M15 5v6M9 13v6",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  const attributes = { class: `icon ${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}

/**
 * @param {IconName} name
 * @param {string} label
 * @param {() => void} [act]
 */
export function iconButton(name, label, act) {
  const attributes = { type: "button", class: "quiet square", "aria-label": label, title: label };
  const button = element("button", attributes, icon(name));
  if (act) button.addEventListener("click", act);
  return button;
}

/**
 * @param {string} label
 * @param {() => void} act
 */
export function textButton(label, act, kind = "") {
  const button = element("button", { type: "button", class: kind }, label);
  button.addEventListener("click", act);
  return button;
}

/** Gives each element with a `data-icon` its icon. */
export function drawIcons() {
  for (const holder of document.querySelectorAll("[data-icon]")) {
    holder.prepend(icon(/** @type {IconName} */ (holder.getAttribute("data-icon"))));
  }
}
