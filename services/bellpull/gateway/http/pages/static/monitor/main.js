// The monitor: asks the gateway twice a second while it is in view.

import { NoKeyError } from "../shared/api.js";
import { byId, element, morph, setText } from "../shared/dom.js";
import { reason } from "../shared/format.js";
import { sleep } from "../shared/sleep.js";
import { findJaeger } from "../shared/traces.js";
import { showEngines } from "./engines.js";
import { followLookup, lookUp } from "./lookup.js";
import { showServices } from "./services.js";
import { showStalls } from "./stalls.js";
import { getState } from "./state.js";
import { showTotals } from "./totals.js";

/** @import { State } from "./state.js" */

const POLL_MS = 500;
const LOG_POLL_MS = 2000;

const span = byId("span", HTMLSelectElement);
const pause = byId("pause", HTMLButtonElement);
let isPaused = false;
let answeredAt = "";

/** @param {boolean} wanted */
function setPaused(wanted) {
  isPaused = wanted;
  setText(pause, isPaused ? "Resume" : "Pause");
  showStatus();
}

function showStatus() {
  const isStale = document.body.classList.contains("stale");
  const status = byId("status", HTMLElement);
  const word = isPaused ? "Paused" : isStale ? "Offline" : "Live";
  status.className = `light ${{ Live: "good", Offline: "bad", Paused: "" }[word]}`;
  setText(status, word === "Live" || !answeredAt ? word : `${word}; figures of ${answeredAt}`);
}

/** @param {State} state */
function problemsOf({ problem, services }) {
  const named = services.flatMap((service) => service.problem ?? []);
  const others = named.filter((one) => !problem?.includes(one));
  return [...(problem ? [reason(problem)] : []), ...others.map((one) => `${one}.`)];
}

/** Apart from the figures, since a look-up may take half a second. */
async function followLog() {
  if (location.hash) lookUp();
  while (true) {
    if (!isPaused && !document.hidden) await Promise.all([showStalls(), followLookup()]);
    await sleep(LOG_POLL_MS);
  }
}

async function poll() {
  let problems;
  try {
    if (!answeredAt) await findJaeger();
    const spanMs = Number(span.value);
    const state = await getState(spanMs);
    showTotals(state);
    showServices(state);
    showEngines(state, spanMs);
    document.body.classList.toggle("no-windows", !state.has_windows);
    byId("no-windows", HTMLElement).hidden = state.has_windows;
    if (!answeredAt) followLog();
    answeredAt = new Date().toLocaleTimeString();
    problems = problemsOf(state);
    document.body.classList.remove("stale");
  } catch (error) {
    problems = [reason(error)];
    document.body.classList.add("stale");
    if (error instanceof NoKeyError) setPaused(true); // or it would ask again at once
  }
  const banner = byId("problem", HTMLElement);
  morph(
    banner,
    problems.map((problem) => element("p", {}, problem)),
  );
  banner.hidden = !problems.length;
  showStatus();
}

pause.addEventListener("click", () => setPaused(!isPaused));
span.addEventListener("change", () => setPaused(false));
while (true) {
  if (!isPaused && !document.hidden) await poll();
  await sleep(POLL_MS);
}
