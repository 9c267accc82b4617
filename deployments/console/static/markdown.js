// Markdown as elements. Text only ever becomes text nodes, so a reply can hold no markup or script.

import { html } from "./dom.js";

const MAX_DEPTH = 8; // of lists, quotes and emphasis. Deeper ones stay as they were written
const FENCE = /^ {0,3}(`{3,}|~{3,})([^`]*)$/;
const INDENTED = /^( {4}|\t)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) /;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// No repeat is unbounded, so that a line of stray marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{1,300})\]\((?<url>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<![\p{L}\p{N}_])(?<under>_{1,3})(?![\s_])(?<underlined>.{1,500}?)(?<![\s_])\k<under>(?![\p{L}\p{N}_])/u,
    /(?<!\*)(?<stars>\*{1,3}|~~)(?![\s*])(?<starred>.{1,500}?)(?<![\s*])\k<stars>(?!\*)/,
  ]
    .map((each) => each.source)
    .join("|"),
  "gu",
);
const TAGS = { 1: ["em"], 2: ["strong"], 3: ["strong", "em"] };

export const markdown = (text) => blocks(text.split(/\r\n?|\n/), 0);

/** Less a tab, or up to `width` spaces. */
const dedented = (line, width) => line.slice(width && line[0] === "\t" ? 1 : Math.min(width, line.search(/[^ ]|$/)));

function blocks(lines, depth) {
  const made = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line));
  const mayNest = depth < MAX_DEPTH;

  const code = (body, language = "") => html("pre", { "data-language": language }, html("code", {}, body.join("\n")));

  function fenced([opening, fence, language]) {
    at++;
    const body = takeWhile((line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
    at++;
    return code(body.map((line) => dedented(line, opening.indexOf(fence))), language.trim().split(" ")[0]);
  }

  function indented() {
    const body = takeWhile((line) => !line.trim() || INDENTED.test(line)).map((line) => dedented(line, 4));
    return code(body.slice(0, body.findLastIndex((line) => line.trim()) + 1));
  }

  function list([, , first]) {
    const made = html(first ? "ol" : "ul", first ? { start: first } : {});
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && Boolean(item[2]) === Boolean(first); ) {
      const [marker, indent] = item;
      const opening = lines[at++].slice(marker.length);
      const rest = takeWhile((line) => !line.trim() || line.startsWith(`${indent}  `) || line.startsWith("\t"));
      made.append(html("li", {}, blocks([opening, ...rest.map((line) => dedented(line, marker.length))], depth + 1)));
    }
    return made;
  }

  function table() {
    const row = (tag, line) => {
      const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
      return html("tr", {}, cells.map((cell) => html(tag, {}, inline(cell.trim(), depth))));
    };
    const head = row("th", lines[at]);
    at += 2;
    return html("table", {}, head, takeWhile((line) => line.includes("|")).map((line) => row("td", line)));
  }

  function paragraph() {
    const own = [lines[at++], ...takeWhile((line) => line.trim() && !startsBlock(line) && !startsTable())];
    return html("p", {}, inline(own.join("\n"), depth));
  }

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) at++;
    else if ((found = FENCE.exec(line))) made.push(fenced(found));
    else if (INDENTED.test(line)) made.push(indented());
    else if ((found = HEADING.exec(line))) {
      made.push(html(`h${Math.min(found[1].length + 2, 6)}`, {}, inline(found[2], depth)));
      at++;
    } else if (RULE.test(line)) {
      made.push(html("hr", {}));
      at++;
    } else if (mayNest && QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      made.push(html("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (mayNest && (found = ITEM.exec(line))) made.push(list(found));
    else made.push(startsTable() ? table() : paragraph());
  }
  return made;
}

function inline(text, depth) {
  const made = [];
  let at = 0;
  for (const { 0: whole, index, groups } of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    made.push(text.slice(at, index), span(groups, depth + 1));
    at = index + whole.length;
  }
  return [...made, text.slice(at)];
}

/** An image is a link too: loading it would tell another site what was said. */
function span({ escaped, code, label, url, under, underlined, stars, starred }, depth) {
  if (escaped) return escaped;
  if (code) return html("code", {}, code);
  if (url) return html("a", { href: url, title: url, target: "_blank", rel: "noreferrer" }, inline(label, depth));
  const tags = stars === "~~" ? ["del"] : TAGS[(under ?? stars).length];
  return tags.reduce((inner, tag) => html(tag, {}, inner), inline(underlined ?? starred, depth));
}
