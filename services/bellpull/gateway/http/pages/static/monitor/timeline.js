// An engine's last windows, as a lane for each stage, and one for each link between processes.

import { element, morph, setText, svg } from "../shared/dom.js";
import { counted, duration, percent } from "../shared/format.js";
import { bubblesOf } from "./bubbles.js";
import { sum } from "./state.js";

/** @import { Interval } from "./bubbles.js" */
/** @import { Pass, RemoteStage, Report } from "./state.js" */

const LANE_PX = 30;
const LINK_PX = 10;
const GROUP_COLOURS = 6;
const NOTABLE_BUBBLES = 0.15;
const IDLE_AFTER_MS = 1500;
const TICKS = 4;

/** @param {number} group */
export function colourOf(group) {
  return `group-${group % GROUP_COLOURS}`;
}

/** @param {Pass} pass @param {number} stage */
function described([id, group, decodeRows, promptRows, passages], stage) {
  const [rung, began, finished] = passages[stage];
  const rows = [
    decodeRows ? counted(decodeRows, "decode row") : "",
    promptRows ? counted(promptRows, "prompt row") : "",
  ];
  return (
    `Window ${id} of group ${group}: ${rows.filter(Boolean).join(" and ")}. It waited ` +
    `${duration(rung - began)} for stage ${stage}, and took ${duration(began - finished)} there.`
  );
}

/** @param {string} kind @param {string} label */
function key(kind, label) {
  return element("span", {}, element("i", { class: kind }), label);
}

export class Timeline {
  #lanes = element("div", { class: "lanes" });
  #axis = element("div", { class: "axis" });
  #legend = element("div", { class: "legend" });
  #note = element("p", { class: "note muted" });
  element = element(
    "div",
    { class: "timeline" },
    this.#lanes,
    this.#axis,
    this.#legend,
    this.#note,
  );
  /** @type {Pass[]} */
  #windows = [];
  /** @type {RemoteStage[]} */
  #remote = [];
  #stages = 0;
  #spanMs = 1;
  #from = -1;

  constructor() {
    new ResizeObserver(() => this.#draw()).observe(this.#axis);
    for (const type of /** @type {const} */ (["pointermove", "pointerdown"])) {
      this.#lanes.addEventListener(type, (event) => this.#point(event));
    }
    this.#lanes.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType === "mouse") this.#draw();
    });
  }

  /** It holds still while it is being pointed at. */
  #isHeld() {
    return matchMedia("(hover: hover)").matches && this.#lanes.querySelector("svg:hover") !== null;
  }

  /**
   * @param {Report} report
   * @param {number} stages
   * @param {number} spanMs
   */
  update({ windows, remote_stages: remote }, stages, spanMs) {
    if (this.#isHeld()) return;
    this.#windows = windows;
    this.#remote = remote;
    this.#stages = stages;
    this.#spanMs = spanMs;
    this.#draw();
  }

  #draw() {
    const windows = this.#windows;
    const end = -(windows.at(-1)?.[4].at(-1)?.[2] ?? 0);
    this.#from = end - this.#spanMs;
    const stages = Array.from({ length: this.#stages }, (_, stage) => stage);
    morph(this.#lanes, [
      ...stages.flatMap((stage) => [...this.#linkLane(stage), ...this.#lane(stage)]),
      ...this.#linkLane(this.#stages),
    ]);
    const ticks = Array.from(
      { length: TICKS + 1 },
      (_, at) => ((TICKS - at) * this.#spanMs) / TICKS,
    );
    morph(
      this.#axis,
      ticks.map((ms) => element("span", {}, ms ? `−${duration(ms)}` : "0")),
    );
    const groups = [...new Set(windows.map((pass) => pass[1]))].sort((a, b) => a - b);
    morph(this.#legend, [
      ...groups.map((group) => key(colourOf(group), `group ${group}`)),
      key("prompt", "with prompt rows"),
      key("bubble", "bubble: a stage idles while there is work"),
    ]);
    let note = "Point at a window for its rows and times.";
    if (-end > IDLE_AFTER_MS) note = `These are the last windows, from ${duration(-end)} ago.`;
    setText(this.#note, windows.length ? note : "No window has run yet.");
  }

  /**
   * A path's rectangle, standing on the lower edge of its lane.
   * @param {Interval} interval
   */
  #bar([start, end], height = LANE_PX, lanePx = LANE_PX) {
    const scale = this.#axis.clientWidth / this.#spanMs;
    const width = (end - start) * scale;
    const drawn = (width > 4 ? width - 1 : width).toFixed(1);
    return `M${((start - this.#from) * scale).toFixed(1)} ${lanePx}v-${height}h${drawn}v${height}z`;
  }

  /** @param {number} stage That it leads to. After the last one, it leads back to the engine. */
  #linkLane(stage) {
    /** @type {Record<string, string>} */
    const paths = {};
    const times = [];
    for (const [, group, , , , links] of this.#windows) {
      for (const [, sent, arrived] of links.filter(([to]) => to === stage)) {
        const bar = this.#bar([-sent, -arrived], LINK_PX, LINK_PX);
        paths[colourOf(group)] = (paths[colourOf(group)] ?? "") + bar;
        times.push(sent - arrived);
      }
    }
    if (!times.length) return [];
    const median = times.sort((a, b) => a - b)[times.length >> 1];
    return [
      element("span", { class: "link muted" }, stage < this.#stages ? "Link" : "Link back"),
      svg(
        "svg",
        { height: String(LINK_PX), "aria-hidden": "true" },
        ...Object.entries(paths).map(([kind, d]) => svg("path", { class: kind, d })),
      ),
      element("span", { class: "transit muted" }, duration(median)),
    ];
  }

  /** @param {number} stage */
  #lane(stage) {
    const from = this.#from;
    // One path for each colour, however many windows there are.
    /** @type {Record<string, string>} */
    const paths = {};
    let prompts = "";
    for (const [, group, , promptRows, passages] of this.#windows) {
      /** @type {Interval} */
      const interval = [-passages[stage][1], -passages[stage][2]];
      paths[colourOf(group)] = (paths[colourOf(group)] ?? "") + this.#bar(interval);
      if (promptRows) prompts += this.#bar(interval, LANE_PX / 4);
    }
    const { bubbles, workMs } = bubblesOf(this.#windows, stage, from);
    const idleMs = sum(bubbles, ([start, end]) => end - start);
    const layers = {
      ...paths,
      prompt: prompts,
      bubble: bubbles.map((interval) => this.#bar(interval)).join(""),
    };
    const drawing = svg(
      "svg",
      { height: String(LANE_PX), "data-stage": String(stage), "aria-hidden": "true" },
      ...Object.entries(layers).map(([kind, d]) => svg("path", { class: kind, d })),
    );
    const kind = idleMs > NOTABLE_BUBBLES * workMs ? "share error" : "share muted";
    const remote = this.#remote.find((one) => one.stage === stage);
    const place = remote ? [remote.service, remote.id] : [];
    return [
      element(
        "span",
        { class: "muted" },
        `Stage ${stage}`,
        ...place.map((name) => element("small", {}, name)),
      ),
      drawing,
      element("span", { class: kind }, workMs ? `${percent(idleMs, workMs)} bubble` : "idle"),
    ];
  }

  /** @param {PointerEvent} event */
  #point({ target, clientX }) {
    const lane = target instanceof Element && target.closest("svg[data-stage]");
    if (!(lane instanceof SVGElement)) return;
    const stage = Number(lane.dataset.stage);
    const { left, width } = lane.getBoundingClientRect();
    const at = this.#from + ((clientX - left) / width) * this.#spanMs;
    const pass = this.#windows.find((one) => -one[4][stage][1] <= at && at <= -one[4][stage][2]);
    const { bubbles } = bubblesOf(this.#windows, stage, this.#from);
    const bubble = bubbles.find(([start, end]) => start <= at && at <= end);
    let note = "No finished window was here then.";
    if (pass) note = described(pass, stage);
    else if (bubble)
      note = `A bubble: stage ${stage} idled for ${duration(bubble[1] - bubble[0])}.`;
    setText(this.#note, note);
  }
}
