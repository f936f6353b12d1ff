// Requests to the gateway. Paths are relative, so the pages also work under a proxy's prefix.

import { apiKey, askForKey } from "./key.js";

export class NoKeyError extends Error {
  message = "This server needs an API key.";
}

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{ message?: string, code?: string }} [error] As the server gave it.
   */
  constructor(status, error) {
    super(error?.message ?? `The server answered ${status}.`);
    this.status = status;
    this.code = error?.code ?? "";
  }
}

/**
 * A refusal is thrown, with the server's own words.
 * @param {string} path
 * @param {{ body?: object, signal?: AbortSignal, mayAsk?: boolean }} [options] `mayAsk`: for a key
 * @returns {Promise<Response>}
 */
export async function request(path, options = {}) {
  const { body, signal, mayAsk = true } = options;
  const key = apiKey.get();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key !== apiKey.get() || (mayAsk && (await askForKey()))) return request(path, options);
    throw new NoKeyError();
  }
  const refusal = await response.json().catch(() => null);
  throw new Refusal(response.status, refusal?.error);
}

/** @param {string} path */
export async function getJson(path) {
  return (await request(path)).json();
}

/**
 * The data of server-sent events, up to `[DONE]`. An error event or a cut is thrown.
 * @param {Response} response
 * @returns {AsyncGenerator<any>}
 */
export async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const chunk = await reader?.read().catch(() => undefined);
    if (!chunk || chunk.done)
      throw new Error("The connection broke before the reply was complete.");
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(response.status, event.error);
      yield event;
    }
  }
}
