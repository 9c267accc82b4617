// One answer to a request: as Markdown and as tokens, with its reasoning, calls and timing.

import { Asides } from "./asides.js";
import { counted, html, rounded, show } from "./dom.js";
import { markdown } from "./markdown.js";
import { TintedText } from "./tokens.js";

const REDRAW_MS = 50;

export class Reply {
  // All that it is made from, so that it can be stored and made again.
  record = { pieces: [], firstTokenMs: null, lastTokenMs: null, firstTokens: 0, ending: "" };
  isFinished = false;
  #asides = new Asides();
  #tinted;
  #formatted = html("div", { class: "markdown" });
  #redraw = null;

  /** A completion has its `prompt` before it, and is no Markdown. */
  constructor(prompt, onGrowth = () => {}) {
    this.#tinted = new TintedText(prompt);
    this.onGrowth = onGrowth;
    this.isChat = prompt === undefined;
    const texts = [this.#tinted.element, ...(this.isChat ? [this.#formatted] : [])];
    this.element = html("div", { class: "answer" }, this.#asides.reasoning, texts, this.#asides.calls);
  }

  static restored(prompt, record) {
    const reply = new Reply(prompt);
    for (const piece of record.pieces) reply.add(piece, 0);
    reply.record = record;
    reply.finish();
    return reply;
  }

  get text() {
    return this.#tinted.text;
  }

  get tokens() {
    return this.#tinted.tokens;
  }

  get tokenIds() {
    return this.record.pieces.flatMap((piece) => piece.ids);
  }

  add(piece, elapsedMs) {
    const { record } = this;
    record.pieces.push(piece);
    this.#asides.add(piece);
    this.#tinted.add(piece);
    if (piece.tokens.length) {
      record.lastTokenMs = elapsedMs;
      record.firstTokenMs ??= elapsedMs;
      record.firstTokens ||= piece.tokens.length;
    }
    this.#redraw ??= setTimeout(() => this.#draw(), REDRAW_MS);
  }

  finish() {
    this.isFinished = true;
    this.#tinted.finish();
    this.#draw();
  }

  facts() {
    const { firstTokenMs, lastTokenMs, firstTokens, ending } = this.record;
    const count = this.tokens.length;
    const rate = (1000 * (count - firstTokens)) / (lastTokenMs - firstTokenMs || 1);
    return [
      count && `first token ${rounded(firstTokenMs)} ms`,
      count > firstTokens && `${rounded(rate)} tokens/s`,
      count && counted(count, "token"),
      ending,
    ].filter(Boolean);
  }

  #draw() {
    clearTimeout(this.#redraw);
    this.#redraw = null;
    if (this.isChat) show(this.#formatted, markdown(this.text));
    this.onGrowth();
  }
}
