// The form: it makes each request, and runs one turn at a time.

import { byId, html, show } from "./dom.js";
import { putBack, takeContent } from "./pictures.js";
import { store, stored } from "./storage.js";
import { choose } from "./tokens.js";
import { Turn } from "./turn.js";

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];
const NEAR_THE_END_PX = 80;
const DOUBLE_TAP_MS = 400;

const form = byId("playground-view");
const fields = form.elements;
const transcript = byId("transcript");
const turns = [];
let running = null; // its AbortController
let scrolledTo = Infinity; // a browser forgets it while the view is hidden
let sentAt = -Infinity;

/** The chosen one stays on offer though it has gone, so that no other answers in its place. */
export function offerModels(names) {
  const chosen = fields.model.value;
  const all = [...new Set([...names, chosen].filter(Boolean))];
  const label = (name) => (names.includes(name) ? name : `${name} (not served)`);
  show(fields.model, all.map((name) => html("option", { value: name }, label(name))));
  fields.model.value = chosen || all[0];
}

export function restoreScroll() {
  transcript.scrollTop = Math.min(scrolledTo, transcript.scrollHeight);
}

/** A request with the form's settings. `content` is a chat's message, or a completion's prompt. */
function requestFor(mode, content, earlier) {
  const system = fields.system.value;
  const numbers = NUMBERS.filter((name) => fields[name].value !== "");
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => turn.messages),
    { role: "user", content },
  ];
  return {
    model: fields.model.value || undefined,
    ...(mode === "chat" ? { messages, ...tools() } : { prompt: content }),
    ...Object.fromEntries(numbers.map((name) => [name, fields[name].valueAsNumber])),
    stop: fields.stop_word.value || undefined,
  };
}

const contentOf = ({ request }) => request.prompt ?? request.messages.at(-1).content;
const textOf = (content) => (typeof content === "string" ? content : content.at(-1).text);

function tools() {
  const text = fields.tools.value.trim();
  return text ? { tools: JSON.parse(text), tool_choice: fields.tool_choice.value } : {};
}

function add(state) {
  const turn = new Turn(state, replay);
  turns.push(turn);
  transcript.append(turn.element);
  transcript.scrollTop = transcript.scrollHeight;
  return turn;
}

/** With no reply to repeat, it is a new try, with the settings as they now are. */
function replay(turn) {
  if (running) return;
  if (!turn.isAnswered) {
    if (![...fields].every((field) => field === fields.prompt || field.reportValidity())) return;
    turn.request = requestFor(turn.mode, contentOf(turn), turns.slice(0, turns.indexOf(turn)));
    if (turn.mode === "chat" && fields.prompt.value === textOf(contentOf(turn))) takeMessage();
  }
  run(turn);
}

function takeMessage() {
  const content = takeContent(fields.prompt.value);
  fields.prompt.value = "";
  return content;
}

async function run(turn) {
  let height = transcript.scrollHeight;
  const follow = () => {
    const wasAtTheEnd = transcript.scrollTop + transcript.clientHeight > height - NEAR_THE_END_PX;
    height = transcript.scrollHeight;
    if (wasAtTheEnd && turn === turns.at(-1)) transcript.scrollTop = height;
  };
  setRunning(new AbortController());
  await turn.run(running.signal, follow);
  if (!turn.isAnswered && turns.includes(turn) && !fields.prompt.value) {
    fields.prompt.value = textOf(contentOf(turn));
    putBack(contentOf(turn));
  }
  follow();
  setRunning(null);
  save();
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) fields.prompt.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  // Not `disabled`, which would take the focus away from the button that was pressed.
  for (const button of transcript.querySelectorAll(".replay")) button.ariaDisabled = Boolean(running);
}

const save = () => store({ fields: Object.fromEntries(new FormData(form)), turns });

function checkTools() {
  try {
    if (fields.mode.value === "chat") tools();
    fields.tools.setCustomValidity("");
  } catch (error) {
    fields.tools.setCustomValidity(error.message);
  }
}

form.addEventListener("input", checkTools);
addEventListener("beforeunload", () => running?.abort()); // or its end would look like the server's
addEventListener("pagehide", save);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return;
  const mode = fields.mode.value;
  const content = mode === "chat" ? takeMessage() : fields.prompt.value;
  run(add({ mode, request: requestFor(mode, content, turns) }));
});

fields.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!running) form.requestSubmit();
  }
});

// An Escape that closes a dialog or a token's card does only that.
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.defaultPrevented && !document.querySelector("dialog[open]")) running?.abort();
});

// Stop takes the place of Send, and so gets the second half of a double click.
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
  else if (event.detail) sentAt = event.timeStamp;
});
byId("stop").addEventListener("click", (event) => {
  if (event.detail < 2 && event.timeStamp - sentAt > DOUBLE_TAP_MS) running?.abort();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  turns.length = 0;
  transcript.replaceChildren();
  choose(null);
  save();
});

transcript.addEventListener("scroll", () => {
  const isAtTheEnd = transcript.scrollTop + transcript.clientHeight >= transcript.scrollHeight - 1;
  if (!form.hidden) scrolledTo = isAtTheEnd ? Infinity : transcript.scrollTop;
});

const before = stored();
if (before.fields.model) fields.model.append(html("option", { value: before.fields.model }, before.fields.model));
for (const [name, value] of Object.entries(before.fields)) fields[name].value = value;
before.turns.forEach(add);
checkTools();
