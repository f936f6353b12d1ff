// A question to the gateway that cannot hang: a frozen one takes connections and never answers.

import { request } from "../shared/api.js";

const ANSWER_MS = 3000;

/** @param {string} path */
export async function ask(path) {
  const signal = AbortSignal.timeout(ANSWER_MS);
  try {
    return await (await request(path, { signal })).json();
  } catch (error) {
    if (!signal.aborted) throw error;
    throw new Error("The gateway does not answer: it is frozen, overloaded or cut off.");
  }
}
