// One request: who sent it, where it ran, and where its time went.

import { element, svg } from "../shared/dom.js";
import { duration, moment, number, reason } from "../shared/format.js";
import { jaegerLink } from "../shared/traces.js";
import { causeView, code, gapViews, muted, stallRow, table, traceView } from "./losses.js";

/** @import { Loss, Row, Stall } from "./losses.js" */

/**
 * @typedef {object} Attempt
 * @property {number} sequence
 * @property {number} number
 * @property {string} engine
 * @property {number | null} slot
 * @property {number} duration_ms
 * @property {string} outcome
 * @property {string} reason
 *
 * @typedef {object} Request As GET /requests gives it.
 * @property {string} request
 * @property {string} trace_id
 * @property {string} arrived
 * @property {string} as_of
 * @property {"ended" | "in_progress" | "unknown"} state
 * @property {string | null} phase
 * @property {number | null} status
 * @property {string | null} error
 * @property {string} route
 * @property {string} key
 * @property {string | null} model
 * @property {string} gateway
 * @property {number | null} prompt_tokens
 * @property {number} cached_tokens
 * @property {number} generated_tokens
 * @property {number} duration_ms
 * @property {Record<string, number>} phase_ms
 * @property {Attempt[]} attempts
 * @property {number} attempt_count
 * @property {(Loss & { advice: string })[]} losses
 * @property {Stall[]} stalls
 * @property {string[]} not_known
 */

/** @type {Record<string, string>} */
const PHASES = {
  prepare: "Preparing",
  queue: "Queue",
  prompt: "Prompt",
  decode: "Decoding",
  send: "Sending",
};

/** @param {Request} request */
function outcome({ state, status, error, phase, duration_ms: ms, as_of: heard }) {
  if (state === "ended") return `${status} after ${duration(ms)}${error ? `: ${error}` : ""}`;
  const doing = PHASES[phase ?? ""].toLowerCase();
  if (state === "unknown") return `Not known; last heard of ${moment(heard)} (${doing})`;
  return `In progress for ${duration(ms)} (${doing})`;
}

/** @param {Request} request */
function factsView(request) {
  const { prompt_tokens: prompt, cached_tokens: cached, generated_tokens: generated } = request;
  const hint = jaegerLink("") ? [] : [" ", muted("With --jaeger-url, this links to Jaeger.")];
  const tokens = `of prompt (${number(cached)} cached), ${number(generated)} generated`;
  /** @type {Row} */
  const facts = {
    Arrived: [`${moment(request.arrived)}, ${request.route} at `, code(request.gateway)],
    Status: [outcome(request)],
    Key: request.key ? [request.key] : [],
    Model: request.model ? [request.model] : [],
    Tokens: prompt ? [`${number(prompt)} ${tokens}`] : [],
    Trace: [traceView(request.trace_id), ...hint],
  };
  const given = Object.entries(facts).filter(([, value]) => value.length);
  const items = given.flatMap(([name, is]) => [element("dt", {}, name), element("dd", {}, ...is)]);
  return element("dl", {}, ...items);
}

/** @param {Request} request */
function phasesView({ phase_ms: times, duration_ms: total }) {
  const share = 100 / (total || 1);
  let before = 0;
  const bars = Object.keys(PHASES).map((phase) => {
    const place = { x: `${before * share}%`, width: `${times[phase] * share}%` };
    before += times[phase];
    return svg("rect", { class: phase, height: "100%", ...place });
  });
  const legend = Object.entries(PHASES).map(([phase, name]) =>
    element("li", {}, element("i", { class: phase }), `${name} ${duration(times[phase])}`),
  );
  const bar = svg("svg", { "aria-hidden": "true" }, ...bars);
  return element("div", { class: "phases" }, bar, element("ul", { class: "legend" }, ...legend));
}

/** @param {Request} request */
function attemptViews({ attempts, attempt_count: count }) {
  const hasSeveral = attempts.some((attempt) => attempt.sequence > 0);
  const rows = attempts.map((attempt) => ({
    Attempt: [`${attempt.number}${hasSeveral ? ` of sequence ${attempt.sequence}` : ""}`],
    Engine: [code(attempt.engine)],
    Slot: [attempt.slot === null ? "not known" : String(attempt.slot)],
    Ran: [duration(attempt.duration_ms)],
    End: [
      attempt.reason
        ? element("span", { class: "error" }, `lost: ${attempt.reason}`)
        : attempt.outcome,
    ],
  }));
  const more = count > rows.length ? [muted(`And ${number(count - rows.length)} more.`)] : [];
  return [...table("Attempts", rows), ...more];
}

/** @param {Request} request */
function lossViews({ losses, stalls, state, not_known: gaps }) {
  const rows = losses.map((loss) => ({
    Cause: [causeView(loss)],
    Lost: [duration(loss.lost_ms)],
    Try: [reason(loss.advice)],
  }));
  const calm = state === "ended" ? "It had no stall." : "It has had no stall so far.";
  return [
    ...table("Lost time", rows),
    ...table("Its stalls", stalls.map(stallRow)),
    ...(stalls.length || gaps.length ? [] : [element("p", {}, calm)]),
    ...gapViews(gaps),
  ];
}

/** @param {Request} request */
export function requestView(request) {
  return element(
    "article",
    { class: "panel rows", "aria-label": "Request" },
    element("h3", {}, code(request.request)),
    factsView(request),
    phasesView(request),
    ...attemptViews(request),
    ...lossViews(request),
  );
}
