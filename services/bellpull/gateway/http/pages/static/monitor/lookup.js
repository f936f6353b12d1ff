// Finds the request that the address names, so that a result can be passed on as a link.

import { Refusal } from "../shared/api.js";
import { byId, element, morph } from "../shared/dom.js";
import { moment, reason } from "../shared/format.js";
import { ask } from "./ask.js";
import { code, gapViews } from "./losses.js";
import { requestView } from "./request.js";

/** @import { Coverage } from "./losses.js" */
/** @import { Request } from "./request.js" */
/** @typedef {{ id: string, requests: Request[] } & Coverage} Answer */

const MOST_CHARACTERS = 2000;

const field = byId("id", HTMLInputElement);
const result = byId("found", HTMLElement);
let isSettled = true;

function wanted() {
  return new URLSearchParams(`id=${location.hash.slice(1)}`).get("id")?.trim() ?? "";
}

/** @param {Answer} answer */
function views({ id, requests, known_since: since, not_known: gaps }) {
  if (requests[0]?.request === id) return requests.map(requestView);
  if (requests.length) return [...requests.map(requestView), ...gapViews(gaps)];
  const kept = `The log has the requests since ${moment(since)}.`;
  const said = element("p", {}, code(id), ` is not known. ${kept}`);
  return [element("div", { class: "panel rows" }, said, ...gapViews(gaps))];
}

async function show() {
  const id = wanted();
  /** @type {Element[]} */
  let shown = [];
  let isFinal = true;
  try {
    /** @type {Answer | ""} */
    const answer = id && (await ask(`requests?id=${encodeURIComponent(id)}`));
    if (answer) {
      shown = views(answer);
      const isOpen = answer.requests.some((one) => one.state !== "ended" || one.not_known.length);
      isFinal = answer.requests.length ? !isOpen : !answer.not_known.length;
    }
  } catch (error) {
    shown = [element("p", { class: "panel error" }, reason(error))];
    isFinal = error instanceof Refusal && error.status === 400;
  }
  if (id !== wanted()) return;
  isSettled = isFinal;
  result.removeAttribute("aria-busy");
  morph(result, shown);
}

export async function lookUp() {
  field.value = wanted();
  result.setAttribute("aria-busy", "true");
  await show();
  if (!field.value) return;
  field.scrollIntoView({ block: "center" });
  result.focus({ preventScroll: true });
}

/** For as long as there may be more to know. */
export async function followLookup() {
  if (!isSettled) await show();
}

function submit() {
  const id = field.value.slice(0, MOST_CHARACTERS).trim();
  if (id === wanted()) lookUp();
  else location.hash = String(new URLSearchParams({ id })).slice("id=".length);
}

byId("find", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
field.addEventListener("focus", () => field.select()); // so that a paste replaces the last id
field.addEventListener("input", (event) => {
  const isPaste = event instanceof InputEvent && event.inputType === "insertFromPaste";
  if (isPaste || !field.value) submit();
});
addEventListener("hashchange", lookUp);
