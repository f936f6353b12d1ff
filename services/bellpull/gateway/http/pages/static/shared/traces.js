// Where a trace id leads.

import { getJson } from "./api.js";

let jaeger = "";

export async function findJaeger() {
  const given = (await getJson("pages/config")).jaeger_url ?? "";
  jaeger = given.startsWith(":") ? `http://${location.hostname}${given}` : given;
}

/**
 * Empty without `--jaeger-url`.
 * @param {string} trace
 */
export function jaegerLink(trace) {
  return jaeger && `${jaeger}/trace/${encodeURIComponent(trace)}`;
}
