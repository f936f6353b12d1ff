// A bubble is time in which a stage is idle although its engine has work.

/** @import { Pass } from "./state.js" */
/** @typedef {[start: number, end: number]} Interval In milliseconds, with 0 at the report. */

/**
 * When the engine had work: a window in flight, or a sequence between two of its tokens.
 * @param {Pass[]} windows In the order of their submission.
 */
function working(windows) {
  /** @type {Interval[]} */
  const intervals = [];
  for (const [, , decodeRows, , passages] of windows) {
    const [start, end] = [-passages[0][0], -passages[passages.length - 1][2]];
    const last = intervals.at(-1);
    if (last && (decodeRows > 0 || start <= last[1])) last[1] = end;
    else intervals.push([start, end]);
  }
  return intervals;
}

/**
 * Only between the stage's first and last listed windows: outside, it may have had unlisted ones.
 * @param {Pass[]} windows
 * @param {number} stage
 * @param {number} since
 */
export function bubblesOf(windows, stage, since) {
  const busy = windows.map((pass) => pass[4][stage]).map(([, began, ended]) => [-began, -ended]);
  /** @type {Interval[]} */
  const bubbles = [];
  let workMs = 0;
  for (const [workStart, workEnd] of working(windows)) {
    let from = Math.max(workStart, since, busy[0][0]);
    const until = Math.min(workEnd, busy[busy.length - 1][1]);
    workMs += Math.max(0, until - from);
    for (const [start, end] of busy) {
      if (Math.min(start, until) > from) bubbles.push([from, Math.min(start, until)]);
      from = Math.max(from, end);
    }
  }
  return { bubbles, workMs };
}
