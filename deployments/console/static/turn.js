// One request and its reply, with its timing, its seed and a way to replay it.

import { events } from "./api.js";
import { Asides } from "./asides.js";
import { showCurl } from "./curl.js";
import { html, rounded } from "./dom.js";
import { MODES } from "./modes.js";
import { shown } from "./pictures.js";
import { TintedText } from "./tokens.js";

export class Turn {
  element = html("article", { class: "turn" });
  #reply = null;
  #original = null; // the first reply's tokens, which a replay must repeat
  #body = html("div", {});
  #facts = html("span", { class: "facts" });
  #verdict = html("span", { class: "verdict", role: "status" });

  constructor(mode, request, onReplay) {
    this.mode = mode;
    this.request = request;
    if (request.messages) {
      this.element.append(html("p", { class: "question" }, shown(request.messages.at(-1).content)));
    }
    const buttons = [
      html("button", { type: "button", class: "replay", onclick: () => onReplay(this) }, "Replay"),
      html("button", { type: "button", class: "copy", onclick: () => showCurl(this) }, "Copy as curl"),
    ];
    this.element.append(this.#body, html("footer", {}, this.#facts, this.#verdict, buttons));
  }

  /** What it adds to a conversation. */
  get messages() {
    const content = this.#reply.text;
    return this.request.messages && content
      ? [this.request.messages.at(-1), { role: "assistant", content }]
      : [];
  }

  async run(signal, onGrowth) {
    const { path, scoring, read } = MODES[this.mode];
    const reply = (this.#reply = new TintedText(this.request.prompt));
    const clock = { sent: performance.now() };
    const asides = new Asides();
    this.#body.replaceChildren(asides.reasoning, reply.element, asides.calls);
    this.#facts.replaceChildren();
    this.#verdict.replaceChildren();
    try {
      for await (const { seed, choices } of events(path, { ...this.request, ...scoring }, signal)) {
        this.request.seed = seed;
        const gained = read(choices[0]);
        asides.add(gained);
        reply.add(gained);
        if (reply.tokens.length) {
          clock.latest = performance.now();
          clock.first ??= clock.latest;
          clock.firstTokens ??= reply.tokens.length;
          this.#showFacts(clock, choices[0].finish_reason);
        }
        onGrowth();
      }
      this.#compare();
    } catch (error) {
      if (signal.aborted) this.#facts.append(html("span", {}, "stopped"));
      else this.#body.append(html("p", { class: "error", role: "alert" }, error.message));
    }
    reply.finish();
    if (reply.tokens.length > (this.#original?.length ?? 0)) this.#original = reply.tokens;
  }

  #showFacts({ sent, first, latest, firstTokens }, finishReason) {
    const count = this.#reply.tokens.length;
    const fact = (before, value, after = "") => html("span", {}, before, html("b", {}, value), after);
    this.#facts.replaceChildren(
      fact("seed ", this.request.seed),
      fact("first token ", rounded(first - sent), " ms"),
      count > firstTokens ? fact("", rounded((1000 * (count - firstTokens)) / (latest - first || 1)), " tokens/s") : "",
      fact("", count, ` token${count === 1 ? "" : "s"}${finishReason === "length" ? ", the limit" : ""}`),
    );
  }

  /** The original may have been stopped early. */
  #compare() {
    if (!this.#original) return;
    const signature = (tokens) => JSON.stringify(tokens.map((each) => [each.bytes, each.logprob]));
    const again = this.#reply.tokens.slice(0, this.#original.length);
    const isSame = signature(again) === signature(this.#original);
    this.#verdict.classList.toggle("error", !isSame);
    this.#verdict.textContent = isSame ? "✓ Identical" : "It differs";
  }
}
