// What GET /pages/state gives.

/**
 * @typedef {object} Slot
 * @property {number} id
 * @property {number} group
 * @property {"idle" | "waiting" | "prefill" | "decode"} state
 * @property {string | null} request
 * @property {number} prompt_tokens
 * @property {number} generated_tokens
 * @property {boolean} spare
 *
 * Times are in milliseconds before the report.
 * @typedef {[rung: number, began: number, finished: number]} Passage
 * @typedef {[toStage: number, sent: number, arrived: number]} Link Between two processes.
 * @typedef {[id: number, group: number, decodeRows: number, promptRows: number, Passage[], Link[]]} Pass
 * @typedef {{ stage: number, id: string, service: string }} RemoteStage
 *
 * @typedef {object} Report
 * @property {Slot[]} slots
 * @property {Pass[]} windows
 * @property {RemoteStage[]} remote_stages
 * @property {Record<string, number>} counts Since the engine started.
 * @property {{ used: number, cached: number, free: number }} kv
 *
 * @typedef {object} Engine
 * @property {string} id
 * @property {string} model
 * @property {number} stages
 * @property {number} groups
 * @property {boolean} draining
 * @property {boolean} hung
 * @property {string} waits_for What it lacks, once it has lost a stage.
 * @property {Report | null} report Null if it did not answer in time.
 *
 * @typedef {object} Service
 * @property {string} id
 * @property {string} kind
 * @property {string | null} model
 * @property {string | null} where Only for a key that sees everything.
 * @property {string} state
 * @property {string | null} since
 * @property {string} detail
 * @property {string | null} problem
 * @property {boolean} replaced
 * @property {{ state: string, started: string, duration_ms: number } | null} last_absence
 *
 * @typedef {object} State
 * @property {string} gateway The one that answered.
 * @property {string | null} problem
 * @property {Service[]} services
 * @property {number} queued Sequences, at all gateways.
 * @property {Engine[]} engines
 * @property {boolean} has_windows Whether this key may see them.
 */

import { ask } from "./ask.js";

/**
 * @param {number} spanMs How far back the windows go.
 * @returns {Promise<State>}
 */
export function getState(spanMs) {
  return ask(`pages/state?seconds=${spanMs / 1000}`);
}

/**
 * The engines that may still be there, and whose figures are not known.
 * @param {State} state
 */
export function unheardEngines({ services, engines }) {
  const silent = services.filter(
    (s) => s.kind === "engine" && ["frozen", "unknown"].includes(s.state),
  );
  return new Set([...silent, ...engines.filter(({ report }) => !report)].map(({ id }) => id));
}

/**
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => number | undefined} value
 */
export function sum(items, value) {
  return items.reduce((total, item) => total + (value(item) ?? 0), 0);
}
