// The fleet's page.

import { byId, html, onPress, quiet, show } from "./dom.js";
import { absent, ago, count, duration, millis, number } from "./format.js";
import { showGuard } from "./guard.js";
import { showLatency } from "./latency.js";
import { linkDown, linkUp } from "./link.js";
import { badge, behind, failing, faulty, glyph, inSync, lookOf, lookOfNode, proxies, shadow, stale, states, unknown, updating } from "./looks.js";
import { orderMap, showMap } from "./map.js";
import { arrive, change, nodeLink, serviceLink, shown } from "./place.js";
import { isServing, showReplicas } from "./replicas.js";
import { Poll } from "./server.js";
import { serviceBadge } from "./services.js";
import { showNoTimeline, showTimeline } from "./timeline.js";

const [fewRows, mostRows] = [25, 500];
const mostMatches = 6;
const timeline = [byId("recent"), byId("recent-note")];

let search;
let filters = new URLSearchParams();
let rows = fewRows;
let overview; // the last answer, with its zones

const poll = new Poll({
  period: 2000,
  request: () => ["overview", [...filters, ["limit", rows], ["layout", overview?.layout ?? ""]]],
  onAnswer({ data }) {
    overview = { zones: overview?.zones, ...data };
    linkUp();
    render(true);
    shown("overview");
  },
  onLoss(error) {
    if (overview) render(false);
    linkDown(error);
  },
});

const recentPoll = new Poll({
  period: 3000,
  request: () => ["overview/recent"],
  onAnswer({ data }) {
    showTimeline(...timeline, data, true);
    shown("recent");
  },
  onLoss(error) {
    showNoTimeline(...timeline, error);
    shown("recent");
  },
});

export function enter(_, box) {
  search = box;
  arrive(["overview", "recent"]);
  recentPoll.start();
}

export function follow(parameters) {
  filters = new URLSearchParams([
    ...parameters.getAll("search").slice(0, 1).map((text) => ["search", text]),
    ...states.filter(({ id }) => parameters.has("state", id)).map(({ id }) => ["state", id]),
  ]);
  rows = Math.min(Math.max(parseInt(parameters.get("rows")) || 0, fewRows), mostRows);
  orderMap(!parameters.has("order", "name"));
  poll.start();
}

// The page stays hidden until the next answer, since the last may be long out of date by then.
export function leave() {
  poll.stop();
  recentPoll.stop();
  byId("fleet").hidden = true;
}

function render(live) {
  let at = 0;
  const zones = overview.zones.map((zone) => ({
    name: zone.name,
    nodes: zone.nodes.map((name) => {
      const i = at++;
      const lag = live ? overview.lagMs[i] : 0;
      return { name, lag, look: live ? lookOf(states[overview.states[i] - 1], overview.troubled[i] === "1") : unknown, selected: overview.selected[i] === "1" };
    }),
  }));
  const nodes = zones.flatMap((zone) => zone.nodes);
  const now = Date.parse(overview.time);
  byId("fleet").hidden = false;
  const selected = nodes.filter(({ selected }) => selected).length;
  showVerdict(nodes, live);
  showMatches(selected, live);
  showGuard(live && overview.guard);
  showMigration(live && overview.migration);
  showStates(Map.groupBy(nodes, ({ look }) => look), live);
  showMap(zones);
  showLatency(overview.replicas, now, live);
  showReplicas(overview.replicas, live);
  showCauses();
  showNodes(selected, now, live);
}

// The server has the verdict of `switchyard status`. This only finds a mark and, if all is well, the words.
function judge(nodes, live) {
  if (!live) return [unknown, "The state of the fleet is unknown"];
  if (overview.troubles.length > 0) {
    const gravest = nodes.reduce((worst, { look }) => (look.gravity > worst.gravity ? look : worst), inSync);
    return [overview.guard?.outage ? failing : gravest.gravity > 0 ? gravest : stale, `Needs attention: ${overview.troubles.join(", ")}`];
  }
  if (nodes.some(({ look }) => look === shadow)) return [shadow, "No node needs attention"];
  if (nodes.some(({ look }) => look === updating)) return [inSync, "Every node is keeping up"];
  return [inSync, "Every node is in sync"];
}

function showVerdict(nodes, live) {
  const [look, verdict] = judge(nodes, live);
  const { replicas, agents } = overview;
  const facts = [
    count(Math.max(0, ...replicas.map(({ services }) => services)), "Service"),
    `${number(replicas.filter(isServing).length)} of ${count(replicas.length, "replica")} serving`,
    ...agents.slice(0, 3).map(({ of, nodes }) => `${number(nodes)} on ${of.mode} ${of.version}`),
    agents.length > 3 && count(agents.length - 3, "other build"),
  ];
  document.title = `${verdict} · Switchyard`;
  show(byId("verdict"), html("h1", null, glyph(look), verdict), live && html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")));
}

// showMatches puts the first of what a search finds where it is seen without scrolling.
function showMatches(selected, live) {
  const { worst, remarks, services } = overview;
  byId("matches-card").hidden = !live || !services;
  if (!live || !services) return search.found();
  const links = [...worst.map(({ name }) => nodeLink(name)), ...services.services.map(({ name }) => serviceLink(name))];
  const label = `${count(selected, "node")}, ${count(services.total, "Service")}`;
  const text = filters.get("search");
  const match = (href, name, kind, verdict) => html("li", null, html("a", { class: "gist", href, "data-key": name }, html("strong", null, name), " ", quiet(kind)), verdict);
  show(byId("matches-note"), label, services.total > services.services.length && [" · ", html("a", { href: `#/services?${new URLSearchParams({ search: text })}` }, "List the Services")]);
  show(byId("matches"),
    worst.slice(0, mostMatches).map((node, i) => match(nodeLink(node.name), node.name, "node", badge(lookOfNode(node, remarks[i].troubled)))),
    services.services.map((service) => match(serviceLink(service.name), service.name, "Service", serviceBadge(service))));
  search.found(text, label, selected + services.total === 1 && (() => location.assign(links[0])));
}

function showMigration(migration) {
  byId("migration").hidden = !migration;
  if (!migration) return;
  const { waiting, moving, moved } = migration;
  const all = waiting + moving + moved;
  show(byId("migration"), html("h2", null, "Migration"), html("progress", { max: all, value: moved, "aria-label": "Nodes moved" }),
    html("span", null, `${number(moved)} of ${count(all, "node")} moved`), quiet(`${number(moving)} moving, ${number(waiting)} on kube-proxy`));
}

const hints = {
  in_sync: "current, in the kernel", behind: "a change is overdue", failing: "kernel writes fail",
  stale: "silent or cut off", disconnected: "stream has ended", no_agent: "none is known", shadow: "writes nothing",
};

function showStates(groups, live) {
  const size = (look) => groups.get(look)?.length ?? 0;
  const listed = states.filter((state) => state !== shadow || size(shadow) > 0 || filters.has("state", shadow.id));
  show(byId("states"), listed.map((state) => {
    const calm = state === behind ? size(updating) : 0;
    const faults = state === inSync ? size(faulty) : 0;
    const loud = size(state) + faults > 0;
    return html("button", {
      type: "button", class: `card tile ${loud ? state.id : "idle"}`, "data-key": state.id,
      "aria-pressed": String(filters.has("state", state.id)), title: state.meaning,
    },
    html("span", null, glyph(state), state.label),
    html("strong", null, live ? number(size(state) + calm + faults) : absent),
    quiet(!live ? "unknown" : faults ? `${number(faults)} with a fault` : calm ? `${loud ? `${number(size(state))} overdue, ` : ""}${number(calm)} updating` : hints[state.id]));
  }));
}

function showCauses() {
  byId("causes-card").hidden = overview.causes.length === 0;
  show(byId("causes"), overview.causes.map(({ of, nodes }) => {
    const text = of.service ? `${of.service}: ${of.error}` : of.error;
    const target = `#/?${new URLSearchParams({ search: of.service || of.error.slice(0, 200) })}`;
    return html("li", null, html("a", { class: "code clip", href: target, title: text, "data-key": text }, text), quiet(count(nodes, "node")));
  }));
}

function showNodes(selected, now, live) {
  const { worst, remarks } = overview;
  show(byId("shown"), `${number(worst.length)} of ${number(selected)}${filters.size ? " that match" : ""}`,
    filters.size > 0 && [" · ", html("a", { href: "#/" }, "Clear filters")]);
  byId("more").hidden = worst.length === selected || rows === mostRows;
  show(byId("nodes"), worst.map((node, i) => html("tr", null,
    html("td", null, html("a", { href: nodeLink(node.name), "data-key": node.name }, node.name)),
    html("td", null, badge(live ? lookOfNode(node, remarks[i].troubled) : unknown)),
    html("td", { class: "number" }, live ? duration(millis(node.lag)) : absent),
    html("td", { class: "number" }, live ? ago(now - Date.parse(node.lastSync)) : absent),
    [proxies[node.proxy], node.zone, `${node.mode} ${node.version}`.trim(), node.replica].map((text) => html("td", { class: "quiet" }, text || absent)),
    html("td", { class: "cause" }, live && remarks[i].cause),
  )), worst.length === 0 && html("tr", null, html("td", { class: "empty", colspan: 9 }, "No node matches.")));
}

onPress(byId("states"), (id) => {
  const chosen = filters.getAll("state");
  change({ state: chosen.includes(id) ? chosen.filter((other) => other !== id) : [...chosen, id] });
});

byId("more").addEventListener("click", () => change({ rows: [Math.min(4 * rows, mostRows)] }));
