// A turn's request as a shell command, in each protocol.

import { hasKey, json } from "./api.js";
import { byId } from "./dom.js";
import { MODES } from "./modes.js";

const PROTOCOLS = {
  openai: async ({ mode, request }) => ({ path: MODES[mode].path, body: request, caveats: [] }),

  async triton({ request }) {
    const { text, caveats } = await promptOf(request);
    const { max_tokens, temperature, top_k, top_p, repetition_penalty, seed, stop } = request;
    const settings = { max_tokens, temperature, top_k, top_p, repetition_penalty, seed };
    return {
      path: "v2/models/ensemble/generate",
      body: { text_input: text, ...settings, stop_words: stop, exclude_input_in_output: true },
      caveats: [...caveats, stop && "Its reply includes the stop word."],
    };
  },

  async yuan({ request }) {
    const { text, caveats } = await promptOf(request);
    const { max_tokens, temperature, top_k, top_p, repetition_penalty, seed, stop } = request;
    const settings = { tokens_to_generate: max_tokens, temperature, top_k, top_p, random_seed: seed };
    return {
      method: "PUT",
      path: "yuan",
      body: { ques_list: [{ id: "0", ques: text }], ...settings },
      caveats: [
        ...caveats,
        !text.endsWith("<sep>") && "Its answer has the prompt before the reply.",
        stop && "It has no stop words.",
        repetition_penalty !== 1 && "It has no repetition penalty.",
      ],
    };
  },
};

const dialog = byId("curl-dialog");
let shown = null;

export async function showCurl(turn) {
  shown = turn;
  dialog.showModal();
  await render();
}

dialog.addEventListener("change", render);

byId("copy").addEventListener("click", async ({ target }) => {
  getSelection().selectAllChildren(byId("command"));
  try {
    await navigator.clipboard.writeText(byId("command").textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Press Ctrl+C"; // browsers lend the clipboard only to HTTPS and localhost
  }
});

async function render() {
  const choice = dialog.querySelector("form").elements.protocol;
  const protocol = choice.value;
  showCall({ caveats: [] });
  const call = await PROTOCOLS[protocol](shown).catch((error) => ({ caveats: [error.message] }));
  if (protocol === choice.value) showCall(call);
}

function showCall(call) {
  byId("copy").disabled = !call.path;
  byId("command").textContent = call.path ? command(call) : "";
  byId("caveats").textContent = call.caveats.filter(Boolean).join(" ");
  byId("copy").textContent = "Copy";
}

function command({ method, path, body }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${method ? `-X ${method} ` : ""}${quoted(new URL(path, location).href)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $LOCKSTEP_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

/** These protocols have no chat, so they take the text that the model's template makes of one. */
async function promptOf({ model, prompt, messages, tools }) {
  const { default_model: reached } = await json("cluster");
  const caveats = [reached !== model && `This protocol reaches ${reached}, and not ${model}, so the reply will differ.`];
  if (!messages) return { text: prompt, caveats };
  if (messages.some(({ content }) => Array.isArray(content))) throw new Error("This protocol takes no pictures.");
  const { tokens } = await json("tokenize", { model, messages, tools });
  if (tools) caveats.push("It neither enforces nor parses tool calls.");
  const { prompt: text } = await json("detokenize", { model, tokens });
  const again = await json("tokenize", { model, prompt: text });
  if (String(again.tokens) !== String(tokens)) {
    caveats.push("As plain text this chat makes other tokens, so the reply may differ.");
  }
  return { text, caveats };
}
