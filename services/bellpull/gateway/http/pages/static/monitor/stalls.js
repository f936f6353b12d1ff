// The recent slow spells, with their causes and what to try.

import { getJson } from "../shared/api.js";
import { byId, element, morph, setText } from "../shared/dom.js";
import { duration, percent } from "../shared/format.js";
import { jaegerLink } from "../shared/traces.js";

/**
 * @typedef {{ cause: string, stage: number | null, lost_ms: number, link?: string }} Loss
 * @typedef {{ started: string, lost_ms: number, losses: Loss[], trace_id: string }} Stall
 */

const MOST_SHOWN = 30;

/** @type {Record<string, string>} */
const ADVICE = {
  another_prompt: "A smaller --window-tokens, or another engine",
  another_image: "Smaller images, or another engine",
  grammar: "A simpler schema, or a core that no stage uses",
  no_free_slot: "A larger --batch, or another engine",
  rate_limit: "More tokens-per-minute for this key",
  full_kv_pool: "A larger --kv-tokens",
  preemption: "A larger --kv-tokens",
  expert_misses: "A larger --moe-cache-mib",
  starved_cpu: "Fewer --threads, or cores of its own",
  late_doorbell: "Fewer --threads, or cores of its own",
  slow_stage: "A more even --layer-split; check memory bandwidth",
  slow_link: "A faster network, or NATS closer to the stages",
  page_store: "A look at the disk, or at JetStream",
  uneven_groups: "--regroup, --slot-policy spread or fewer --batch-groups",
  bus: "A look at NATS and the network",
  slow_reader: "A look at the client and at proxies",
  recovery: "The engines' logs",
};

/** @param {string} trace */
function traceView(trace) {
  const href = jaegerLink(trace);
  const code = element("code", {}, trace);
  return href ? element("a", { href, target: "_blank", title: "Open in Jaeger" }, code) : code;
}

/** @param {Stall} stall */
function row({ started, lost_ms: lostMs, losses, trace_id: trace }) {
  const causes = losses
    .filter((loss, at) => at === 0 || loss.lost_ms >= lostMs / 10)
    .map(({ cause, stage, link, lost_ms: ms }) => {
      const where = link ?? (stage === null ? "" : `stage ${stage}`);
      const more = `${where && `${where}, `}${percent(ms, lostMs)}`;
      return element(
        "div",
        {},
        element("code", {}, cause),
        " ",
        element("span", { class: "muted" }, more),
      );
    });
  const cells = [
    [new Date(started).toLocaleTimeString()],
    [duration(lostMs)],
    causes,
    [ADVICE[losses[0].cause] ?? ""],
    [traceView(trace)],
  ];
  return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
}

/** A trace id in the address narrows the list to that request. */
export async function showStalls() {
  /** @type {Stall[]} */
  const all = (await getJson("stalls")).stalls;
  const trace = location.hash
    .slice(1)
    .toLowerCase()
    .match(/^[0-9a-f]{32}$/)?.[0];
  const stalls = all.filter((stall) => !trace || stall.trace_id === trace);
  const hint = jaegerLink("") ? "" : " With --jaeger-url, traces link to Jaeger.";
  let note = stalls.length ? "" : "No stalls since this gateway started.";
  if (trace) note = stalls.length ? "" : "It has no stall among the recent ones.";
  if (stalls.length > MOST_SHOWN) note = `These are the newest ${MOST_SHOWN} of ${stalls.length}.`;
  setText(byId("stalls-note", HTMLElement), note + (trace || stalls.length ? hint : ""));
  byId("one-trace", HTMLElement).hidden = !trace;
  morph(byId("trace", HTMLElement), trace ? [traceView(trace)] : []);
  byId("stalls-table", HTMLElement).hidden = !stalls.length;
  morph(byId("stalls", HTMLElement), stalls.slice(0, MOST_SHOWN).map(row));
}
