// A reply's text, tinted token by token, and the card that shows a token's alternatives.

import { byId, html, percent } from "./dom.js";

const GAP_PX = 8;
const tokensOf = new WeakMap(); // by span. A character that is split makes one span of several
let chosen = null;

export class TintedText {
  text = "";
  tokens = [];
  #shown = 0; // characters
  #unplaced = []; // {piece, tokens}, whose text the server still holds back
  #partial = [];
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  constructor(prompt) {
    this.element = html(
      "div",
      {
        class: "reply",
        role: "group",
        tabindex: 0,
        "aria-label": "Reply. The arrow keys show each token's alternatives",
        "aria-busy": true,
        onpointerover: (event) => choose(event.target),
        onpointerleave: (event) => event.pointerType === "mouse" && choose(null),
        onblur: () => this.element.contains(chosen) && choose(null),
        onkeydown: (event) => this.#walk(event),
      },
      prompt ? html("span", { class: "prompt" }, prompt) : [],
    );
  }

  add({ text, tokens }) {
    this.text += text;
    for (const token of tokens) {
      this.tokens.push(token);
      this.#partial.push(token);
      const piece = this.#decoder.decode(new Uint8Array(token.bytes), { stream: true });
      if (piece) this.#unplaced.push({ piece, tokens: this.#partial.splice(0) });
    }
    this.#place(false);
  }

  finish() {
    this.#place(true);
    this.element.append(this.text.slice(this.#shown));
    this.element.ariaBusy = false;
  }

  /** Only the reply's own text is shown: a control token has none, and a stop string is cut. */
  #place(isFinished) {
    while (this.#unplaced.length) {
      const { piece, tokens } = this.#unplaced[0];
      const text = this.text.slice(this.#shown, this.#shown + piece.length);
      const fits = piece.startsWith(text);
      if (fits && text !== piece && !isFinished) return;
      this.#unplaced.shift();
      if (!fits || !text) continue;
      const probability = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
      const span = html("span", { class: "token", "--surprise": `${100 * (1 - probability) ** 2}%` }, text);
      tokensOf.set(span, tokens);
      this.element.append(span);
      this.#shown += text.length;
    }
  }

  #walk(event) {
    const spans = [...this.element.querySelectorAll(".token")];
    const [at, last] = [spans.indexOf(chosen), spans.length - 1];
    const moves = { ArrowRight: Math.min(at + 1, last), ArrowLeft: Math.max(at - 1, 0), Home: 0, End: last, Escape: -1 };
    if (!(event.key in moves) || (event.key === "Escape" && at < 0)) return;
    event.preventDefault();
    const span = spans[moves[event.key]];
    span?.scrollIntoView({ block: "nearest" });
    choose(span);
  }
}

/** Anything but a token's span puts the card away. */
export function choose(span) {
  const card = byId("alternatives");
  chosen?.classList.remove("chosen");
  chosen = tokensOf.has(span) ? span : null;
  card.hidden = !chosen;
  if (!chosen) return;
  chosen.classList.add("chosen");
  card.replaceChildren(...tokensOf.get(chosen).map(alternativesOf));
  placeCard();
}

/** Beside its token, unless that has left the transcript's view. */
function placeCard() {
  if (!chosen) return;
  const card = byId("alternatives");
  const { left, top, bottom } = chosen.getBoundingClientRect();
  const view = byId("transcript").getBoundingClientRect();
  if (bottom <= view.top || top >= view.bottom) return choose(null);
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + GAP_PX + card.offsetHeight < clientHeight;
  card.style.left = `${Math.min(left, clientWidth - card.offsetWidth - GAP_PX)}px`;
  card.style.top = `${fitsBelow ? bottom + GAP_PX : Math.max(0, top - GAP_PX - card.offsetHeight)}px`;
}

addEventListener("scroll", placeCard, { capture: true });
for (const change of ["change", "hashchange"]) addEventListener(change, () => choose(null));

function alternativesOf(token) {
  const others = token.alternatives.filter((each) => String(each.bytes) !== String(token.bytes));
  const ranked = [token, ...others].sort((a, b) => b.logprob - a.logprob);
  const row = (each) => {
    const share = Math.exp(each.logprob);
    return html(
      "li",
      { class: each === token ? "chosen" : "", "--share": `${100 * share}%` },
      html("code", {}, spelled(each.bytes)),
      html("span", {}, percent(share)),
    );
  };
  return html("ol", {}, ranked.map(row));
}

function spelled(bytes) {
  const text = new TextDecoder().decode(new Uint8Array(bytes));
  if (text.includes("\ufffd")) return bytes.map((byte) => `\\x${byte.toString(16)}`).join("");
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}
