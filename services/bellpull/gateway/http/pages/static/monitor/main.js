// The monitor: asks the gateway twice a second while it is in view.

import { NoKeyError } from "../shared/api.js";
import { byId, setText } from "../shared/dom.js";
import { reason } from "../shared/format.js";
import { sleep } from "../shared/sleep.js";
import { findJaeger } from "../shared/traces.js";
import { showEngines } from "./engines.js";
import { showStalls } from "./stalls.js";
import { getState } from "./state.js";
import { showTotals } from "./totals.js";

const POLL_MS = 500;
const POLLS_PER_STALL_LIST = 4;

const span = byId("span", HTMLSelectElement);
const pause = byId("pause", HTMLButtonElement);
let isPaused = false;
let polls = 0;

/** @param {boolean} wanted */
function setPaused(wanted) {
  isPaused = wanted;
  setText(pause, isPaused ? "Resume" : "Pause");
  showStatus();
}

function showStatus() {
  const isStale = document.body.classList.contains("stale");
  const status = byId("status", HTMLElement);
  status.dataset.status = isPaused ? "Paused" : isStale ? "Offline" : "Live";
  setText(status, status.dataset.status);
}

async function poll() {
  let problem = "";
  try {
    if (polls === 0) await findJaeger();
    const spanMs = Number(span.value);
    const state = await getState(spanMs);
    showTotals(state);
    showEngines(state.engines, spanMs);
    document.body.classList.toggle("no-windows", !state.has_windows);
    byId("no-windows", HTMLElement).hidden = state.has_windows;
    if (polls % POLLS_PER_STALL_LIST === 0) await showStalls();
    if (polls === 0 && location.hash) byId("stalls-title", HTMLElement).scrollIntoView();
    polls += 1;
    problem = state.problem ? reason(state.problem) : "";
    document.body.classList.remove("stale");
  } catch (error) {
    problem = reason(error);
    document.body.classList.add("stale");
    if (error instanceof NoKeyError) setPaused(true); // or it would ask again at once
  }
  const banner = byId("problem", HTMLElement);
  setText(banner, problem);
  banner.hidden = !problem;
  showStatus();
}

pause.addEventListener("click", () => setPaused(!isPaused));
span.addEventListener("change", () => setPaused(false));
addEventListener("hashchange", () => showStalls().catch(() => {})); // the next poll reports it
while (true) {
  if (!isPaused && !document.hidden) await poll();
  await sleep(POLL_MS);
}
