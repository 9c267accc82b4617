// One request and its reply, with its timing, its seed and ways to check it.

import { events, json } from "./api.js";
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
  #tokenIds = []; // of the latest reply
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
      html("button", { type: "button", class: "verify", onclick: () => this.#verify() }, "Verify"),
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
    this.#tokenIds = [];
    try {
      const body = { ...this.request, ...scoring, return_token_ids: true };
      for await (const { seed, choices } of events(path, body, signal)) {
        this.request.seed = seed;
        this.#tokenIds.push(...(choices[0].token_ids ?? []));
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
    this.#showVerdict(isSame, isSame ? "✓ Identical" : "It differs");
  }

  /** Has the server read the reply once, which is quicker than writing it again. */
  async #verify() {
    const token_ids = [...this.#tokenIds];
    try {
      const { verified, first_mismatch: at } = await json("v1/verify", { request: this.request, token_ids });
      if (verified) this.#showVerdict(true, "✓ Verified");
      else if (at === token_ids.length) this.#showVerdict(true, "✓ Verified as far as it goes");
      else this.#showVerdict(false, `It differs at token ${at + 1}`);
    } catch (error) {
      this.#showVerdict(false, error.message);
    }
  }

  #showVerdict(isGood, text) {
    this.#verdict.classList.toggle("error", !isGood);
    this.#verdict.textContent = text;
  }
}
