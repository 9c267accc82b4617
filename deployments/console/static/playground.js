// The form: it makes each request, and runs one turn at a time.

import { byId, html, show } from "./dom.js";
import { takeContent } from "./pictures.js";
import { choose } from "./tokens.js";
import { Turn } from "./turn.js";

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];
const NEAR_THE_END_PX = 80;

const form = byId("playground-view");
const fields = form.elements;
const transcript = byId("transcript");
let turns = [];
let running = null; // its AbortController

export function offerModels(names) {
  const before = fields.model.value;
  show(fields.model, ...names.map((name) => html("option", { value: name }, name)));
  if (names.includes(before)) fields.model.value = before;
}

function request() {
  const [prompt, system, stop] = [fields.prompt, fields.system, fields.stop_word].map((each) => each.value);
  const numbers = NUMBERS.filter((name) => fields[name].value !== "");
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => turn.messages),
    { role: "user", content: fields.mode.value === "chat" ? takeContent(prompt) : prompt },
  ];
  return {
    model: fields.model.value || undefined,
    ...(fields.mode.value === "chat" ? { messages, ...tools() } : { prompt }),
    ...Object.fromEntries(numbers.map((name) => [name, fields[name].valueAsNumber])),
    stop: stop || undefined,
  };
}

function tools() {
  const text = fields.tools.value.trim();
  return text ? { tools: JSON.parse(text), tool_choice: fields.tool_choice.value } : {};
}

async function run(turn) {
  if (running) return;
  let height = transcript.scrollHeight;
  const follow = () => {
    const wasAtTheEnd = transcript.scrollTop + transcript.clientHeight > height - NEAR_THE_END_PX;
    height = transcript.scrollHeight;
    if (wasAtTheEnd && turn === turns.at(-1)) transcript.scrollTop = height;
  };
  setRunning(new AbortController());
  await turn.run(running.signal, follow);
  follow();
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) fields.prompt.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  // Not `disabled`, which would take the focus away from the button that was pressed.
  for (const button of transcript.querySelectorAll(".replay")) button.ariaDisabled = Boolean(running);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return;
  const turn = new Turn(fields.mode.value, request(), run);
  turns.push(turn);
  transcript.append(turn.element);
  transcript.scrollTop = transcript.scrollHeight;
  if (turn.mode === "chat") fields.prompt.value = "";
  run(turn);
});

form.addEventListener("input", () => {
  try {
    if (fields.mode.value === "chat") tools();
    fields.tools.setCustomValidity("");
  } catch (error) {
    fields.tools.setCustomValidity(error.message);
  }
});

fields.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!running) form.requestSubmit();
  }
});

byId("stop").addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  transcript.replaceChildren();
  choose(null);
});
