// The fleet's stalls: filtered, summed by cause, and listed.

import { byId, element, morph, setText } from "../shared/dom.js";
import { counted, duration, moment, number, reason } from "../shared/format.js";
import { ask } from "./ask.js";
import { code, gapViews, muted, stallRow, table, traceView } from "./losses.js";

/** @import { Coverage, Stall } from "./losses.js" */

/**
 * @typedef {{ cause: string, lost_ms: number, stalls: number, requests: number, advice: string }} Sum
 * @typedef {{ stalls: Stall[], count: number, by_cause: Sum[], choices: Record<string, string[]> } & Coverage} Answer
 */

const FIRST_SHOWN = 30;
const MOST_SHOWN = 512;

const filters = byId("filters", HTMLFormElement);
const list = byId("stalls", HTMLElement);
const more = byId("more", HTMLButtonElement);
const newer = byId("newer", HTMLButtonElement);
let limit = FIRST_SHOWN;
let asked = 0;
/** What the list shows, to tell whether an answer differs. */
let shown = "";

/** @param {Answer["choices"]} choices */
function showChoices(choices) {
  for (const [name, values] of Object.entries(choices)) {
    const select = byId(`filter-${name}`, HTMLSelectElement);
    if (select === document.activeElement) continue; // its list may be open
    const chosen = select.value;
    const all = [...new Set([...values, chosen].filter(Boolean))];
    morph(
      select,
      all.map((one) => new Option(one, one)),
      1,
    );
    select.value = chosen;
    select.hidden = !all.length;
  }
}

/** @param {Sum} sum */
function sumRow({ cause, lost_ms: lostMs, stalls, requests, advice }) {
  return {
    Cause: [code(cause)],
    Lost: [duration(lostMs)],
    Stalls: [number(stalls)],
    Requests: [number(requests)],
    Try: [reason(advice)],
  };
}

/** @param {Stall} stall */
function listRow(stall) {
  const link = element("a", { href: `#${stall.request}` }, code(stall.request));
  const key = stall.key ? [" ", muted(stall.key)] : [];
  return {
    ...stallRow(stall),
    Ids: [element("div", {}, link, ...key), traceView(stall.trace_id)],
  };
}

/** @param {Answer} answer */
function showList({ stalls, count, by_cause: sums, known_since: since, not_known: gaps }) {
  const listed = count > stalls.length ? `; these are the newest ${stalls.length}` : "";
  const found = count ? `${counted(count, "stall")} found${listed}.` : "No stall was found.";
  const note = `${found} Nothing is known from before ${moment(since)}.`;
  morph(list, [
    ...table("Lost time by cause", sums.map(sumRow)),
    ...table("Newest stalls", stalls.map(listRow)),
    element("p", { class: "muted" }, note),
    ...gapViews(gaps),
  ]);
  more.hidden = count <= stalls.length || limit === MOST_SHOWN;
}

/** @param {boolean} isAskedFor If not, the rows stay as they are while somebody is at them. */
export async function showStalls(isAskedFor = false) {
  const query = new URLSearchParams({ limit: String(limit) });
  for (const select of filters.querySelectorAll("select")) query.set(select.name, select.value);
  const own = ++asked;
  /** @type {Answer | Error} */
  const answer = await ask(`stalls?${query}`).catch((error) => error);
  if (own !== asked) return;
  list.classList.toggle("stale", answer instanceof Error);
  if (answer instanceof Error) {
    // The old rows must not pass for what was asked for.
    if (isAskedFor || !shown) setText(list, reason(answer));
    return;
  }
  showChoices(answer.choices);
  const latest = JSON.stringify([answer.stalls, answer.not_known]);
  const hasSelection = getSelection()?.toString() && getSelection()?.containsNode(list, true);
  const isInUse = list.matches(":hover, :has(:focus-visible)") || hasSelection;
  const isHeld = !isAskedFor && isInUse && list.querySelector("table");
  if (!isHeld) {
    showList(answer);
    shown = latest;
  }
  newer.hidden = shown === latest;
}

filters.addEventListener("change", () => showStalls(true));
newer.addEventListener("click", () => showStalls(true));
more.addEventListener("click", () => {
  limit = Math.min(MOST_SHOWN, 4 * limit);
  showStalls(true);
});
