// The map of all nodes by zone, and the cursor that the mouse and the keyboard move over it.

import { byId, html, quiet, show } from "./dom.js";
import { count, duration, number } from "./format.js";
import { Grid, Pen } from "./grid.js";
import { badge, glyph, looks, updating } from "./looks.js";
import { change, nodeLink, remember } from "./place.js";

const map = byId("map");
const tip = byId("tip");
const order = byId("order");
const marker = html("div", { class: "marker", hidden: "" });
map.append(marker);

let given = []; // zones, with their nodes by name
let zones = []; // the same, as drawn
let pen;
let cursor = null; // { zone, cell }, both indexes
const panels = []; // { section, header, grid } for each zone

export function showMap(newZones) {
  given = newZones;
  draw();
}

export function orderMap(worstFirst) {
  order.setAttribute("aria-pressed", worstFirst);
  draw();
}

function draw() {
  if (map.clientWidth === 0) return;
  const followed = document.activeElement === map && nodeAt(cursor)?.name;
  const worstFirst = order.getAttribute("aria-pressed") === "true";
  zones = given.map(({ name, nodes }) => ({ name, nodes: worstFirst ? nodes.toSorted((a, b) => b.look.gravity - a.look.gravity) : nodes }));
  pen = new Pen(map, map.clientWidth, zones.reduce((sum, { nodes }) => sum + nodes.length, 0));

  for (const { section } of panels.splice(zones.length)) section.remove();
  zones.forEach((zone, i) => {
    const { header, grid } = (panels[i] ??= addPanel());
    const groups = Map.groupBy(zone.nodes, ({ look }) => look);
    show(header, html("h3", null, zone.name || "No zone"), quiet(count(zone.nodes.length, "node")),
      looks.filter((look) => look.gravity > 0 && groups.has(look)).sort((a, b) => b.gravity - a.gravity).map((look) =>
        html("span", { class: "tally" }, glyph(look), `${number(groups.get(look).length)} ${look.label.toLowerCase()}`)));
    grid.draw(zone.nodes, pen);
  });
  const awaiting = given.flatMap(({ nodes }) => nodes.filter(({ look }) => look === updating)).length;
  show(byId("legend"), awaiting > 0 && [glyph(updating), `a change is on its way to ${count(awaiting, "node")}`]);
  point(followed ? find(followed) : cursor);
}

function addPanel() {
  const [header, grid] = [html("header"), new Grid()];
  return { header, grid, section: map.appendChild(html("section", null, header, grid.canvas)) };
}

const nodeAt = (place) => place && zones[place.zone]?.nodes[place.cell];

function find(name) {
  const cells = zones.map(({ nodes }) => nodes.findIndex((node) => node.name === name));
  const zone = cells.findIndex((cell) => cell >= 0);
  return { zone, cell: cells[zone] };
}

function point(place) {
  const node = nodeAt(place);
  cursor = node ? place : null;
  marker.hidden = !node;
  show(tip, node && [html("strong", null, node.name), badge(node.look), node.look.gravity > 0 && node.lag > 0 && quiet(`lag ${duration(node.lag)}`)]);
  if (!node) return;
  const { canvas } = panels[place.zone].grid;
  const left = canvas.offsetLeft + (place.cell % pen.columns) * pen.width;
  const top = canvas.offsetTop + Math.floor(place.cell / pen.columns) * pen.height;
  Object.assign(marker.style, { left: `${left}px`, top: `${top}px`, width: `${pen.width}px`, height: `${pen.height}px` });
  Object.assign(tip.style, {
    left: `${map.offsetLeft + Math.max(0, Math.min(left, map.clientWidth - tip.offsetWidth))}px`,
    top: `${map.offsetTop + top + pen.height + 8}px`,
  });
}

function pointAtMouse({ target, offsetX, offsetY }) {
  const zone = panels.findIndex(({ grid }) => grid.canvas === target);
  point(zone < 0 ? null : { zone, cell: Math.floor(offsetY / pen.height) * pen.columns + Math.floor(offsetX / pen.width) });
}

function open() {
  remember();
  if (cursor) location.hash = nodeLink(nodeAt(cursor).name);
}

// step moves by cells, and into the next zone past either end.
function step({ zone, cell }, by) {
  if (nodeAt({ zone, cell: cell + by })) return { zone, cell: cell + by };
  return by > 0 ? { zone: zone + 1, cell: 0 } : { zone: zone - 1, cell: zones[zone - 1]?.nodes.length - 1 };
}

const moves = {
  ArrowLeft: (from) => step(from, -1),
  ArrowRight: (from) => step(from, 1),
  ArrowUp: (from) => step(from, -pen.columns),
  ArrowDown: (from) => step(from, pen.columns),
  PageUp: ({ zone }) => ({ zone: zone - 1, cell: 0 }),
  PageDown: ({ zone }) => ({ zone: zone + 1, cell: 0 }),
  Home: ({ zone }) => ({ zone, cell: 0 }),
  End: ({ zone }) => ({ zone, cell: zones[zone]?.nodes.length - 1 }),
};

map.addEventListener("keydown", (event) => {
  if (event.key === "Enter") open();
  if (event.key === "Escape") point(null);
  if (!moves[event.key] || event.altKey || event.metaKey) return;
  event.preventDefault();
  const next = cursor ? moves[event.key](cursor) : { zone: 0, cell: 0 };
  if (nodeAt(next)) point(next);
  marker.scrollIntoView({ block: "nearest" });
});
map.addEventListener("focus", () => point(cursor ?? { zone: 0, cell: 0 }));
map.addEventListener("blur", () => point(null));
map.addEventListener("pointermove", pointAtMouse);
map.addEventListener("pointerleave", () => point(null));
map.addEventListener("click", (event) => {
  pointAtMouse(event);
  open();
});

order.addEventListener("click", () => change({ order: [order.ariaPressed === "true" && "name"] }));
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
