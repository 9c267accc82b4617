// A small plot of one figure over the last minutes.

import { html, rounded, svg } from "./dom.js";
import { WINDOW_S } from "./history.js";

const SPANS_S = [15, 30, 60, WINDOW_S]; // the axis grows with the history
const [LEFT, RIGHT, TOP, BOTTOM] = [36, 340, 6, 106];

export function plot(title, unit, points, figure) {
  const known = points.filter((point) => point[figure] !== null);
  const ceiling = roundedUp(Math.max(1, ...known.map((point) => point[figure])));
  const ageS = (point) => points.at(-1).time - point.time;
  const spanS = SPANS_S.find((span) => points.every((point) => ageS(point) <= span));
  const x = (point) => RIGHT - (ageS(point) / spanS) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - (value / ceiling) * (BOTTOM - TOP);

  const runs = [[]]; // the line breaks where there was nothing to measure
  for (const point of points) {
    if (point[figure] === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  const shapes = runs.filter((run) => run.length).flatMap((run) => {
    const line = `M${run.map((point) => `${x(point)},${y(point[figure])}`).join("L")}h0`;
    return [
      svg("path", { class: "area", d: `${line}V${BOTTOM}H${x(run[0])}Z` }),
      svg("path", { class: "curve", d: line }),
    ];
  });
  const rules = [0, ceiling / 2, ceiling].flatMap((value) => [
    svg("path", { class: "rule", d: `M${LEFT},${y(value)}H${RIGHT}` }),
    svg("text", { x: LEFT - 6, y: y(value) + 3, "text-anchor": "end" }, rounded(value)),
  ]);
  const latest = known.length ? `${rounded(known.at(-1)[figure])} ${unit}` : "no data";
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, title, html("b", {}, latest)),
    svg(
      "svg",
      { viewBox: `0 0 ${RIGHT} ${BOTTOM + 16}`, role: "img", "aria-label": `${title}: ${latest}` },
      rules,
      shapes,
      svg("text", { x: LEFT, y: BOTTOM + 15 }, `${spanS} s ago`),
      svg("text", { x: RIGHT, y: BOTTOM + 15, "text-anchor": "end" }, "now"),
    ),
  );
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}
