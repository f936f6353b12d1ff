// A panel for each engine: its timeline, its groups of slots and its KV pool.

import { byId, cached, element, morph, setChildren, setText, svg } from "../shared/dom.js";
import { counted, number } from "../shared/format.js";
import { unheardEngines } from "./state.js";
import { colourOf, Timeline } from "./timeline.js";

/** @import { Engine, Report, Slot, State } from "./state.js" */

// With more, a slot is a square without words.
const MOST_LABELLED_SLOTS = 64;
const STATES = { idle: "idle", waiting: "no pages", prefill: "prefill", decode: "decode" };

/** @param {Slot} slot */
function slotView({
  id,
  state,
  request,
  prompt_tokens: prompt,
  generated_tokens: generated,
  spare,
}) {
  const tokens = `${counted(prompt, "prompt token")}, ${number(generated)} generated`;
  const unnamed = state === "idle" ? "idle" : "another key's request";
  const title = `Slot ${id}: ${request ? `${request}, ${tokens}` : unnamed}`;
  const count = request ? ` ${number(state === "decode" ? generated : prompt)}` : "";
  return element(
    "li",
    { class: `slot ${state}`, title },
    element("span", {}, (spare ? "spare" : STATES[state]) + count),
  );
}

/** @param {Slot[]} slots @param {number} group */
function groupView(slots, group) {
  const own = slots.filter((slot) => slot.group === group);
  const busy = own.filter((slot) => slot.state !== "idle").length;
  return element(
    "div",
    { class: `group ${colourOf(group)}` },
    element("h4", {}, `Group ${group} `, element("span", {}, `${busy} of ${own.length} busy`)),
    element("ul", {}, ...own.map(slotView)),
  );
}

/** @param {Report} report */
function poolView({ kv: { used, cached: kept, free }, counts }) {
  const total = used + kept + free;
  /** @type {(kind: string, tokens: number) => Element} */
  const bar = (kind, tokens) =>
    svg("rect", { class: kind, height: "100%", width: `${(100 * tokens) / total}%` });
  const preempted = counts.preemptions ? `; ${counted(counts.preemptions, "preemption")}` : "";
  const text = `${number(used)} used, ${number(kept)} cached, ${number(free)} free${preempted}`;
  return [
    element("h4", {}, "KV tokens ", element("span", {}, text)),
    svg("svg", { "aria-hidden": "true" }, bar("cached", used + kept), bar("used", used)),
  ];
}

class Panel {
  #answeredAt = "";
  #timeline = new Timeline();
  #name = element("h3");
  #facts = element("span", { class: "muted" });
  #warning = element("span", { class: "error" });
  #groups = element("div", { class: "groups" });
  #pool = element("div", { class: "pool" });
  element = element(
    "section",
    { class: "panel engine" },
    element("header", {}, this.#name, this.#facts, this.#warning),
    this.#timeline.element,
    this.#groups,
    this.#pool,
  );

  /** @param {Engine} engine @param {number} spanMs */
  update({ id, model, stages, groups, draining, hung, waits_for: lacks, report }, spanMs) {
    setText(this.#name, model);
    setText(this.#facts, [id, counted(stages, "stage"), counted(groups, "group")].join(" · "));
    let warning = hung ? "hung" : draining ? "draining" : "";
    if (lacks) warning = `waits for ${lacks}`;
    if (!report) return this.markStale();
    setText(this.#warning, warning);
    this.element.classList.remove("stale");
    this.#answeredAt = new Date().toLocaleTimeString();
    this.#timeline.update(report, stages, spanMs);
    this.#groups.classList.toggle("dense", report.slots.length > MOST_LABELLED_SLOTS);
    morph(
      this.#groups,
      Array.from({ length: groups }, (_, at) => groupView(report.slots, at)),
    );
    morph(this.#pool, poolView(report));
  }

  markStale() {
    const figures = this.#answeredAt && `; figures of ${this.#answeredAt}`;
    setText(this.#warning, `not answering${figures}`);
    this.element.classList.add("stale");
  }
}

/** @type {Map<string, Panel>} */
const panels = new Map();

/** @param {State} state @param {number} spanMs */
export function showEngines(state, spanMs) {
  const [heard, unheard] = [new Set(state.engines.map(({ id }) => id)), unheardEngines(state)];
  for (const [id, panel] of panels) {
    if (unheard.has(id)) panel.markStale();
    else if (!heard.has(id)) panels.delete(id);
  }
  const updated = state.engines.map(({ id }) => cached(panels, id, () => new Panel()));
  const byName = [...panels].sort(([one], [other]) => one.localeCompare(other));
  setChildren(
    byId("engines", HTMLElement),
    byName.map(([, panel]) => panel.element),
  );
  for (const [at, panel] of updated.entries()) panel.update(state.engines[at], spanMs);
  const isBlind = unheard.size > 0 || state.services.some((s) => s.kind === "nats" && s.problem);
  const none = byId("no-engines", HTMLElement);
  setText(none, isBlind ? "No engine can be heard." : "No engine is running.");
  none.hidden = panels.size > 0;
}
