// Calls the server, and asks for the key when it wants one. Paths are relative to the page.

import { byId } from "./dom.js";

const KEY = "lockstep-api-key";
const PATIENCE_MS = 5000;
let asking = null;

/** The server could not be reached, fell silent, or went away. */
export class LostError extends Error {
  message = "The server does not answer.";
}

function lost() {
  throw new LostError();
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** With no `signal`, it gives up on a server that is silent for a few seconds. */
async function call(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: JSON.stringify(body),
      signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
    }).catch(lost);
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => null); // a proxy may send a page
      throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.getItem(KEY)) await (asking ??= askForKey());
  }
}

export const json = async (...request) => (await call(...request)).json().catch(lost);

export const text = async (path) => (await call(path)).text().catch(lost);

/** Yields each event of a streamed answer. */
export async function* events(path, body, signal) {
  const response = await call(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read().catch(lost)).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  lost();
}

async function askForKey() {
  const dialog = byId("key-dialog");
  const field = dialog.querySelector("input");
  byId("key-refused").hidden = !hasKey();
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (field.validity.valid) sessionStorage.setItem(KEY, field.value.trim());
  field.value = "";
  asking = null;
}
