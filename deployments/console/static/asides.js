// What a reply holds beside its text: reasoning and tool calls.

import { html } from "./dom.js";

export class Asides {
  reasoning = html("details", { class: "reasoning", open: "", hidden: "" }, html("summary", {}, "Reasoning"));
  calls = html("div", { class: "calls" });

  add({ reasoning, calls = [] }) {
    if (reasoning) {
      this.reasoning.hidden = false;
      this.reasoning.append(reasoning);
    }
    for (const { index, function: called } of calls) {
      if (called.name) this.calls.append(html("pre", { class: "call" }, html("b", {}, called.name), " "));
      this.calls.children[index].append(called.arguments);
    }
  }
}
