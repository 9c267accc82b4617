// Draws the cluster view from /cluster and the history of /metrics.

import { byId, html, percent, show } from "./dom.js";
import { plot } from "./plot.js";

const HUE_STEP = 137.5; // the golden angle, which keeps any number of colours apart
const MOST_NAMES = 8;
const hues = new Map(); // by group

export function showCluster({ models, replicas, failovers, recent_failovers }, points) {
  const figures = {
    "Groups ready": replicas.filter(isReady).length,
    Running: sum(replicas, "running"),
    Queued: sum(replicas, "waiting") + sum(models, "held"),
    "Cache in use": percent(cacheShare(replicas)),
    "Requests resumed": failovers,
  };
  show(byId("figures"), Object.entries(figures).map(figure));
  show(byId("plots"), [
    plot("Throughput", "tokens/s", points, "tokensPerS"),
    plot("First token, mean", "ms", points, "firstTokenMs"),
    plot("Next token, mean", "ms", points, "nextTokenMs"),
  ]);
  show(byId("models"), [modelTable(models, replicas)]);
  show(byId("groups"), [groupTable(replicas)]);
  show(byId("nodes"), nodes(replicas));
  show(byId("failovers"), [failoverTable(recent_failovers)]);
}

function modelTable(models, replicas) {
  const row = (model) => {
    const all = replicas.filter((group) => group.model === model.name);
    const own = all.filter((group) => group.role !== "prefill");
    const prefilling = all.filter(isReady).length - own.filter(isReady).length;
    const { min_replicas: fewest, max_replicas: most } = model;
    return [
      model.name,
      [state(model), model.problem ? html("span", { class: "error" }, model.problem) : ""],
      own.filter(isReady).length +
        (fewest === most ? ` of ${most}` : ` (scales from ${fewest} to ${most})`) +
        (model.prefill_replicas ? `, and ${prefilling} for prefill` : "") +
        (model.enable_expert_parallel ? ", with whole experts" : ""),
      listed(model.adapters),
      sum(own, "running"),
      sum(own, "waiting") + model.held,
      meter(own),
    ];
  };
  return table(["Model", "State", "Groups", "Adapters", "Running", "Queued", "Cache"], models.map(row));
}

function groupTable(replicas) {
  const row = (group) => [
    badge(group.id),
    group.model,
    state(group),
    group.role,
    layout(group),
    listed(group.adapters),
    group.running,
    group.waiting,
    [meter([group]), group.host_cache_tokens ? `, and ${onHost(group)} of the host's` : ""],
    group.preemptions ?? 0,
  ];
  const headings = ["Group", "Model", "State", "Role", "Ranks", "Adapters held", "Running", "Queued", "Cache", "Preempted"];
  return replicas.length ? table(headings, replicas.map(row)) : nothing("No group is running.");
}

function nodes(replicas) {
  const ranks = replicas.flatMap((group) => group.ranks.map((rank) => ({ ...rank, group })));
  const chip = ({ group, rank, pid, stage, layers }) => {
    const place = stagesOf(group) > 1 ? ` · stage ${stage}, layers ${layers.join(" to ")}` : "";
    return html("li", {}, badge(group.id), ` rank ${rank} · pid ${pid}${place}`);
  };
  const node = ([name, own]) =>
    html("div", { class: "node" }, html("h3", {}, name), html("ul", {}, own.map(chip)));
  const byNode = [...Map.groupBy(ranks, (rank) => rank.node)];
  return byNode.length ? byNode.map(node) : [nothing("No rank is running.")];
}

function failoverTable(losses) {
  const row = ({ time, model, group, requests }) => [
    new Date(1000 * time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" }),
    badge(group),
    requests,
    model,
  ];
  return losses.length
    ? table(["Time", "Group lost", "Requests", "Model"], losses.toReversed().map(row))
    : nothing("No group has been lost.");
}

function table(headings, rows) {
  const head = html("tr", {}, headings.map((heading) => html("th", {}, heading)));
  const cell = (content, at) => html("td", { "data-heading": headings[at] }, content);
  const body = rows.map((cells) => html("tr", {}, cells.map(cell)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, body));
}

function meter(groups) {
  const share = cacheShare(groups);
  return [html("span", { class: "meter", "--share": `${100 * share}%` }), percent(share)];
}

/** A group has the same colour wherever it appears. */
function badge(id) {
  if (!hues.has(id)) hues.set(id, (180 + hues.size * HUE_STEP) % 360);
  return html("code", { class: "group", "--hue": hues.get(id) }, id);
}

const figure = ([name, value]) =>
  html("div", { class: "card" }, html("dt", {}, name), html("dd", {}, value));
const state = (item) => html("span", { class: `state ${item.state}` }, item.state);
const nothing = (words) => html("p", { class: "nothing" }, words);
const listed = (names = []) =>
  names.slice(0, MOST_NAMES).join(", ") + (names.length > MOST_NAMES ? ` and ${names.length - MOST_NAMES} more` : "") || "none";
const stagesOf = (group) => new Set(group.ranks.map((rank) => rank.stage)).size;
const layout = (group) =>
  group.ranks.length + (stagesOf(group) > 1 ? ` in ${stagesOf(group)} stages` : "");
const onHost = (group) => percent(group.host_cache_tokens_held / group.host_cache_tokens);
const isReady = (group) => group.state === "ready";
const sum = (items, key) => items.reduce((total, item) => total + (item[key] ?? 0), 0);
const cacheShare = (groups) =>
  sum(groups, "kv_cache_tokens_held") / (sum(groups, "kv_cache_tokens") || 1);
