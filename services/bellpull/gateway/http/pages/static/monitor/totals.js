// The figures of all engines together, each with a chart of the last minute.

import { byId, element, morph, setText, svg } from "../shared/dom.js";
import { number, percent } from "../shared/format.js";
import { sum, unheardEngines } from "./state.js";

/** @import { Report, State } from "./state.js" */
/** @typedef {{ time: number, seconds: number, values: Record<string, number> }} Sample */

const KEPT_S = 60;
const RATE_S = 2;

/** @type {Sample[]} Its values are what the counts grew by, and the two gauges. */
let samples = [];
/** @type {Map<string, Record<string, number>>} By engine, as they come and go. */
const counted = new Map();

/** @param {State} state @param {Record<string, number>} gauges */
function addSample({ engines }, gauges) {
  const time = performance.now() / 1000; // behind a load balancer, gateways' clocks would differ
  const values = { ...gauges };
  for (const { id, report } of engines) {
    if (!report) continue;
    const before = counted.get(id) ?? report.counts;
    for (const [name, count] of Object.entries(report.counts)) {
      values[name] = (values[name] ?? 0) + count - (before[name] ?? 0);
    }
    counted.set(id, report.counts);
  }
  const seconds = time - (samples.at(-1)?.time ?? time);
  const kept = samples.filter((sample) => sample.time > time - KEPT_S);
  samples = [...kept, { time, seconds, values }];
}

/** @param {Sample} last */
function within(last, seconds = RATE_S) {
  return samples.filter(({ time }) => time <= last.time && time > last.time - seconds);
}

/** @param {string} name @returns {(sample: Sample) => number} */
function rateOf(name) {
  return (sample) => {
    const recent = within(sample);
    return sum(recent, ({ values }) => values[name]) / (sum(recent, (one) => one.seconds) || 1);
  };
}

/** @param {(sample: Sample) => number} valueAt @param {number} [top] */
function chart(valueAt, top) {
  const [values, now] = [samples.map(valueAt), samples[samples.length - 1].time];
  const most = (top ?? Math.max(...values)) || 1;
  const xs = samples.map(({ time }) => (KEPT_S - now + time).toFixed(1));
  const line = values.map((value, at) => `${xs[at]} ${(1 - value / most).toFixed(2)}`).join("L");
  return svg(
    "svg",
    { viewBox: `0 -0.05 ${KEPT_S} 1.1`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { class: "base", d: `M0 1H${KEPT_S}` }),
    svg("path", { class: "area", d: `M${xs[0]} 1L${line}V1z` }),
    svg("path", { class: "line", d: `M${line}` }),
  );
}

/** @param {string} label @param {string} value @param {string} unit @param {Element} below */
function tile(label, value, unit, below) {
  const figure = element("p", {}, element("b", {}, value), " ", element("span", {}, unit));
  return element("div", { class: "panel tile" }, element("h3", {}, label), figure, below);
}

/**
 * Of the last minute, or since the start if nothing was looked up in it.
 * @param {string} label
 * @param {string} hits
 * @param {string[]} tries The counts that add up to all lookups.
 * @param {Report[]} reports
 */
function hitTile(label, hits, tries, reports) {
  /** @type {(all: Record<string, number>[], names: string[]) => number} */
  const total = (all, names) => sum(all, (counts) => sum(names, (name) => counts[name]));
  const recent = samples.map(({ values }) => values);
  const isRecent = total(recent, tries) > 0;
  const all = isRecent ? recent : reports.map(({ counts }) => counts);
  const [hit, tried] = [total(all, [hits]), total(all, tries)];
  const width = `${(100 * hit) / (tried || 1)}%`;
  const bar = svg(
    "svg",
    { class: "meter", "aria-hidden": "true" },
    svg("rect", { height: "100%", width }),
  );
  return tile(label, percent(hit, tried), isRecent ? "last minute" : "since start", bar);
}

/** @param {State} state */
export function showTotals(state) {
  const reports = state.engines.flatMap(({ report }) => report ?? []);
  const slots = reports.flatMap((report) => report.slots);
  const busy = slots.filter((slot) => slot.state !== "idle").length;
  const used = sum(reports, ({ kv }) => kv.used);
  const pool = used + sum(reports, ({ kv }) => kv.cached + kv.free);
  addSample(state, { busy, used });
  const unheard = [...unheardEngines(state)];
  const leftOut = unheard.length ? `These figures lack ${unheard.join(", ")}: no answer.` : "";
  setText(byId("left-out", HTMLElement), leftOut);
  /** @type {(value: number) => string} */
  const known = (value) => (reports.length ? number(value) : "–");
  /** @type {(label: string, name: string) => Element} */
  const speed = (label, name) =>
    tile(label, known(rateOf(name)(samples[samples.length - 1])), "tokens/s", chart(rateOf(name)));
  const spares = slots.filter((slot) => slot.spare).length;
  const counts = [
    slots.length && `of ${number(slots.length)}`,
    spares && `${number(spares)} spare`,
    state.queued && `${number(state.queued)} queued`,
  ];
  const tiles = [
    speed("Generated", "generated_tokens"),
    speed("Prompts read", "prompt_tokens"),
    tile(
      "Busy slots",
      known(busy),
      counts.filter(Boolean).join(", "),
      chart((s) => s.values.busy, slots.length),
    ),
    tile(
      "KV in use",
      percent(used, pool),
      pool ? `of ${number(pool)}` : "",
      chart((s) => s.values.used, pool),
    ),
    hitTile(
      "Prefix cache hits",
      "prefix_hit_tokens",
      ["prefix_hit_tokens", "prompt_tokens"],
      reports,
    ),
  ];
  if (reports.some(({ counts }) => "moe_cache_hits" in counts)) {
    tiles.push(
      hitTile(
        "Expert cache hits",
        "moe_cache_hits",
        ["moe_cache_hits", "moe_cache_misses"],
        reports,
      ),
    );
  }
  if (reports.some(({ counts }) => counts.drafted_tokens > 0)) {
    tiles.push(hitTile("Drafts accepted", "accepted_tokens", ["drafted_tokens"], reports));
  }
  morph(byId("totals", HTMLElement), tiles);
}
