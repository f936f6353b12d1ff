// Lost time, and the tables that show it.

import { element } from "../shared/dom.js";
import { duration, moment, percent } from "../shared/format.js";
import { jaegerLink } from "../shared/traces.js";

/**
 * @typedef {object} Loss
 * @property {string} cause
 * @property {number | null} stage
 * @property {number} lost_ms
 * @property {string} [link]
 * @property {string} [service]
 *
 * @typedef {object} Stall
 * @property {string} started
 * @property {number} lost_ms
 * @property {boolean} ongoing
 * @property {Loss[]} losses
 * @property {string} advice
 * @property {string | null} engine
 * @property {string} key
 * @property {string} request
 * @property {string} trace_id
 *
 * @typedef {{ known_since: string, not_known: string[] }} Coverage
 * @typedef {Record<string, (Node | string)[]>} Row Its cells, by their headings.
 */

/** @param {string} text */
export function muted(text) {
  return element("span", { class: "muted" }, text);
}

/** @param {string} text */
export function code(text) {
  return element("code", {}, text);
}

/**
 * On a narrow screen each cell stands under the last, with its heading as a label.
 * @param {string} label
 * @param {Row[]} rows
 */
export function table(label, rows) {
  if (!rows.length) return [];
  const headings = Object.keys(rows[0]);
  /** @type {(row: Row) => Element[]} */
  const cells = (row) =>
    headings.map((name) => element("td", { "data-label": name }, ...row[name]));
  const head = element(
    "tr",
    {},
    ...headings.map((name) => element("th", { "data-label": name }, name)),
  );
  const body = rows.map((row) => element("tr", {}, ...cells(row)));
  const parts = [element("thead", {}, head), element("tbody", {}, ...body)];
  return [element("table", {}, element("caption", {}, label), ...parts)];
}

/** @param {Loss} loss @param {string} [share] */
export function causeView({ cause, stage, link, service }, share = "") {
  const where = link ?? service ?? (stage === null ? "" : `stage ${stage}`);
  return element("div", {}, code(cause), " ", muted([where, share].filter(Boolean).join(", ")));
}

/** @param {string} trace */
export function traceView(trace) {
  const href = jaegerLink(trace);
  if (!href) return code(trace);
  return element("a", { href, target: "_blank", title: "Open in Jaeger" }, code(trace));
}

/** @param {Stall} stall @returns {Row} */
export function stallRow({ started, ongoing, lost_ms: lostMs, losses, engine }) {
  /** @type {(ms: number) => string} */
  const share = (ms) => (ms < lostMs / 100 ? "under 1%" : percent(ms, lostMs));
  return {
    Began: [moment(started), ...(ongoing ? [element("div", { class: "error" }, "ongoing")] : [])],
    Lost: [duration(lostMs)],
    Cause: losses.map((loss) => causeView(loss, share(loss.lost_ms))),
    Engine: engine ? [code(engine)] : [],
  };
}

/** @param {string[]} gaps */
export function gapViews(gaps) {
  return gaps.map((gap) => element("p", { class: "gap" }, `Not known: ${gap}.`));
}
