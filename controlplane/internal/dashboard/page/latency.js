// The chart of propagation latency: for each interval, a bar from the median to the 99th percentile.

import { byId, html, quiet, show, svg } from "./dom.js";
import { absent, clock, count, duration, millis } from "./format.js";

const interval = 5000;
const spans = [1, 2, 5, 15].map((minutes) => minutes * 60e3);
const [width, height] = [380, 132];
const plot = { left: 44, right: width - 2, top: 8, bottom: height - 20 };

// Percentiles cannot be added up, so each interval shows its slowest replica's.
function merge(replicas) {
  const byStart = Map.groupBy(replicas.flatMap(({ propagation }) => propagation), ({ start }) => Date.parse(start));
  return [...byStart].sort(([a], [b]) => a - b).map(([start, parts]) => ({
    start,
    p50: Math.max(...parts.map(({ p50 }) => millis(p50))),
    p99: Math.max(...parts.map(({ p99 }) => millis(p99))),
    arrivals: parts.reduce((sum, part) => sum + part.count, 0),
  }));
}

export function showLatency(replicas, now, live) {
  const points = merge(replicas);
  if (points.length === 0) {
    show(byId("latency"), html("p", { class: "empty" }, "No arrival is on record for the last 15 minutes."));
    return;
  }
  const last = points.at(-1);
  const figure = (ms, label) => html("span", null, html("strong", null, live ? duration(ms) : absent), quiet(label));
  show(byId("latency"),
    html("p", { class: "figures" }, figure(last.p50, "median"), figure(last.p99, "99th percentile")),
    chart(points, Math.max(now, last.start + interval)));
}

function chart(points, end) {
  const span = spans.find((span) => end - span <= points[0].start) ?? spans.at(-1);
  // The scale is logarithmic, in whole decades from no less than a tenth of a millisecond.
  const decade = (ms) => Math.log10(Math.max(ms, 0.1));
  const low = Math.floor(decade(Math.min(...points.map(({ p50 }) => p50))));
  const high = Math.max(Math.ceil(decade(Math.max(...points.map(({ p99 }) => p99)))), low + 1);
  const x = (time) => plot.right - ((end - time) / span) * (plot.right - plot.left);
  const y = (ms) => plot.bottom - ((decade(ms) - low) / (high - low)) * (plot.bottom - plot.top);
  const barWidth = Math.min(0.7 * (x(interval) - x(0)), 12);
  const worst = Math.max(...points.map(({ p99 }) => p99));

  const grid = Array.from({ length: high - low + 1 }, (_, i) => 10 ** (low + i)).map((ms) => [
    svg("line", { x1: plot.left, x2: plot.right, y1: y(ms), y2: y(ms) }),
    svg("text", { x: plot.left - 6, y: y(ms) + 3.5, "text-anchor": "end" }, duration(ms)),
  ]);
  const bars = points.filter(({ start }) => start >= end - span).map(({ start, p50, p99, arrivals }) => {
    const across = { x: x(start + interval / 2) - barWidth / 2, width: barWidth, rx: 1 };
    return svg("g", null,
      svg("title", null, `${clock(start)}: median ${duration(p50)}, 99th percentile ${duration(p99)}, ${count(arrivals, "arrival")}`),
      svg("rect", { class: "tail", ...across, y: y(p99), height: y(p50) - y(p99) }),
      svg("rect", { class: "median", ...across, y: y(p50) - 1.5, height: 3 }));
  });
  return svg("svg", {
    class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img",
    "aria-label": `Over the last ${count(span / 60e3, "minute")}, the 99th percentile was at most ${duration(worst)}.`,
  }, grid,
  svg("text", { x: plot.left, y: height - 3 }, `${span / 60e3} min ago`),
  svg("text", { x: plot.right, y: height - 3, "text-anchor": "end" }, "now"), bars);
}
