// Switches between the views, and keeps both up to date.

import { json, LostError, text } from "./api.js";
import { showCluster } from "./cluster.js";
import { byId, counted } from "./dom.js";
import { History } from "./history.js";
import { offerModels, restoreScroll } from "./playground.js";

const POLL_MS = 2000;
const history = new History();

function showView() {
  const current = location.hash === "#cluster" ? "#cluster" : "#playground";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === current ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = link.hash !== current;
  }
  restoreScroll();
}

function showHealth(state, words) {
  byId("health").className = `state ${state}`;
  if (byId("health").textContent !== words) byId("health").textContent = words;
}

async function refresh() {
  try {
    const cluster = await json("cluster");
    history.add(await text("metrics"), Date.now() / 1000);
    offerModels(cluster.models.flatMap((model) => [model.name, ...model.adapters]));
    showCluster(cluster, history.points);
    const down = cluster.models.filter((model) => model.state === "unavailable").length;
    if (down) showHealth("unavailable", `${counted(down, "model")} unavailable`);
    else showHealth("ready", `Serving ${counted(cluster.models.length, "model")}`);
    byId("cluster-view").classList.remove("stale");
  } catch (error) {
    showHealth("unavailable", error instanceof LostError ? "The server does not answer" : error.message);
    byId("cluster-view").classList.add("stale");
  }
}

addEventListener("hashchange", showView);
showView();
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
