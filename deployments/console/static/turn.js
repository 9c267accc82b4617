// One request and its reply, with its seed and ways to check it.

import { events, json, LostError } from "./api.js";
import { showCurl } from "./curl.js";
import { counted, html, show } from "./dom.js";
import { MODES } from "./modes.js";
import { shown } from "./pictures.js";
import { Reply } from "./reply.js";

const LOST = "The server was lost, so this reply is incomplete. Replay tries again.";

export class Turn {
  element = html("article", { class: "turn" });
  #reply = null;
  #body = html("div", {});
  #error = html("p", { class: "error", role: "alert", hidden: "" });
  #facts = html("span", { class: "facts" });
  #verdict = html("span", { class: "verdict", role: "status" });

  constructor({ mode, request, record, error }, onReplay) {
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
    this.element.append(this.#body, this.#error, html("footer", {}, this.#facts, this.#verdict, buttons));
    if (record) this.#show(Reply.restored(request.prompt, record));
    this.#showError(error);
  }

  /** What the constructor takes. */
  toJSON() {
    const { mode, request } = this;
    const record = this.#reply?.isFinished ? this.#reply.record : { ...this.#reply.record, ending: "stopped" };
    return { mode, request, record, error: this.#error.textContent };
  }

  get isAnswered() {
    return this.#reply?.tokens.length > 0;
  }

  /** What it adds to a conversation. */
  get messages() {
    const content = this.#reply?.text;
    return this.request.messages && content
      ? [this.request.messages.at(-1), { role: "assistant", content }]
      : [];
  }

  /** A reply that is there stays until its replay is complete. */
  async run(signal, onGrowth) {
    const original = this.isAnswered ? this.#reply : null;
    const reply = new Reply(this.request.prompt, onGrowth);
    const showProgress = () =>
      original ? this.#showVerdict(true, `Replaying: ${counted(reply.tokens.length, "token")}`) : this.#showFacts();
    if (!original) this.#show(reply);
    this.#showVerdict(true, original ? "Replaying" : "");
    this.#showError("");
    try {
      await this.#stream(reply, signal, showProgress);
      if (original) {
        this.#compare(original.tokens, reply.tokens, original.record.ending);
        this.#show(reply);
      }
    } catch (error) {
      if (original) {
        this.#showVerdict(signal.aborted, signal.aborted ? "The replay was stopped" : `The replay failed. ${error.message}`);
      } else if (!signal.aborted) this.#showError(error instanceof LostError ? LOST : error.message);
      reply.record.ending = signal.aborted ? "stopped" : "incomplete";
    }
    reply.finish();
    this.#showFacts();
  }

  async #stream(reply, signal, onPiece) {
    const { path, scoring, read } = MODES[this.mode];
    const body = { ...this.request, ...scoring, return_token_ids: true };
    const sent = performance.now();
    for await (const { model, seed, choices: [choice] } of events(path, body, signal)) {
      Object.assign(this.request, { model: this.request.model ?? model, seed });
      reply.add({ ...read(choice), ids: choice.token_ids ?? [] }, performance.now() - sent);
      if (choice.finish_reason === "length") reply.record.ending = "at the limit";
      onPiece();
    }
  }

  #show(reply) {
    this.#reply = reply;
    this.#body.replaceChildren(reply.element);
    this.#showFacts();
  }

  #showFacts() {
    const { model, seed } = this.request;
    const facts = this.#reply.facts().map((fact) => html("span", {}, fact));
    show(this.#facts, [
      html("span", { class: "model" }, model ?? ""),
      html("span", {}, seed === undefined ? [] : ["seed ", html("b", {}, seed)]),
      ...facts,
    ]);
  }

  #showError(message = "") {
    this.#error.textContent = message;
    this.#error.hidden = !message;
  }

  /** An original that was cut short can be compared only as far as it went. */
  #compare(original, replay, ending) {
    const signature = (tokens) => JSON.stringify(tokens.map((each) => [each.bytes, each.logprob]));
    const isCut = ["stopped", "incomplete"].includes(ending) && original.length < replay.length;
    const isSame = signature(isCut ? replay.slice(0, original.length) : replay) === signature(original);
    const extent = isCut ? ` in the first ${original.length} of ${replay.length} tokens` : "";
    this.#showVerdict(isSame, (isSame ? "✓ Identical" : "It differs") + extent);
  }

  /** Has the server read the reply once, which is quicker than writing it again. */
  async #verify() {
    const token_ids = this.#reply.tokenIds;
    try {
      const endless = new AbortController().signal; // it may have to queue
      const { verified, first_mismatch: at } = await json("v1/verify", { request: this.request, token_ids }, endless);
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
