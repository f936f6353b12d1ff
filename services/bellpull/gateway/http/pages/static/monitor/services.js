// Every service, with its state.

import { byId, element, morph } from "../shared/dom.js";
import { duration, moment, reason } from "../shared/format.js";
import { code, muted, table } from "./losses.js";

/** @import { Service, State } from "./state.js" */

/** @param {string} state */
function stateName(state) {
  return state.replace("_", " ");
}

/** @param {Service} service @param {boolean} isAsked Whether it is the gateway that answered. */
function notes({ detail, replaced, last_absence: absence }, isAsked) {
  const said = [
    isAsked && "it answered this page",
    detail,
    replaced && "another has taken its place",
  ];
  if (absence) {
    const { state, duration_ms: ms, started } = absence;
    said.push(`it was ${stateName(state)} for ${duration(ms)}, from ${moment(started)}`);
  }
  return said.filter(Boolean).map(reason).join(" ");
}

/** @param {Service} service */
function stateView({ state, problem }) {
  const tone = problem || state === "cut_off" ? "bad" : state === "up" ? "good" : "";
  return element("span", { class: `light ${tone}` }, stateName(state));
}

/** @param {State} state */
export function showServices({ services, gateway }) {
  const rows = services.map((service) => ({
    Service: [code(service.id), " ", muted(service.model ?? "")],
    State: [stateView(service)],
    Since: service.since ? [moment(service.since)] : [],
    ...(service.where === null ? {} : { Where: [service.where] }),
    Note: [notes(service, service.id === gateway)],
  }));
  morph(byId("services", HTMLElement), table("Services", rows));
}
