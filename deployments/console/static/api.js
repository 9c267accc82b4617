// Calls the server, and asks for the key when it wants one. Paths are relative to the page.

import { byId } from "./dom.js";

const KEY = "lockstep-api-key";
let asking = null;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export async function call(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => null); // a proxy may send a page
      throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.getItem(KEY)) await (asking ??= askForKey());
  }
}

export const json = async (path, body) => (await call(path, body)).json();

/** Yields each event of a streamed answer. */
export async function* events(path, body, signal) {
  const response = await call(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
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
