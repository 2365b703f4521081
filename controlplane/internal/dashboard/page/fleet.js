// The fleet's page.

import { byId, html, onPress, quiet, show } from "./dom.js";
import { absent, ago, count, duration, millis, number } from "./format.js";
import { guardVerdict, showGuard } from "./guard.js";
import { showLatency } from "./latency.js";
import { linkDown, linkUp } from "./link.js";
import { badge, behind, disconnected, glyph, inSync, lookOf, lookOfNode, proxies, shadow, stale, states, unknown, updating } from "./looks.js";
import { showMap } from "./map.js";
import { nodeLink } from "./node.js";
import { isServing, showReplicas } from "./replicas.js";
import { Poll } from "./server.js";

const [fewRows, mostRows] = [25, 500];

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
  },
  onLoss(error) {
    if (overview) render(false);
    linkDown(error);
  },
});

export function enter(parameters) {
  filters = new URLSearchParams([
    ...parameters.getAll("search").slice(0, 1).map((text) => ["search", text]),
    ...states.filter(({ id }) => parameters.has("state", id)).map(({ id }) => ["state", id]),
  ]);
  poll.start();
}

// The page stays hidden until the next answer, since the last may be long out of date by then.
export function leave() {
  poll.stop();
  byId("fleet").hidden = true;
}

// filter replaces one filter's values, and goes to the fleet's page.
export function filter(name, values) {
  const next = new URLSearchParams(filters);
  next.delete(name);
  values.forEach((value) => next.append(name, value));
  location[byId("fleet").hidden ? "assign" : "replace"](`#/?${next}`);
}

function render(live) {
  let at = 0;
  const zones = overview.zones.map((zone) => ({
    name: zone.name,
    nodes: zone.nodes.map((name) => {
      const i = at++;
      const lag = live ? overview.lagMs[i] : 0;
      return { name, lag, look: live ? lookOf(states[overview.states[i] - 1], lag) : unknown, selected: overview.selected[i] === "1" };
    }),
  }));
  const nodes = zones.flatMap((zone) => zone.nodes);
  const now = Date.parse(overview.time);
  byId("fleet").hidden = false;
  showVerdict(nodes, live);
  showGuard(live && overview.guard);
  showMigration(live && overview.migration);
  showStates(Map.groupBy(nodes, ({ look }) => look), live);
  showMap(zones);
  showLatency(overview.replicas, now, live);
  showReplicas(overview.replicas, live);
  showCauses();
  showNodes(nodes.filter(({ selected }) => selected).length, now, live);
}

function judge(nodes, live) {
  const troubled = nodes.filter(({ look }) => look.gravity > 0).length;
  const down = overview.replicas.filter((replica) => !isServing(replica)).length;
  const need = (n, total, noun) => `${number(n)} of ${count(total, noun)} ${n === 1 ? "needs" : "need"} attention`;
  if (!live) return [unknown, "The state of the fleet is unknown"];
  if (overview.guard) return guardVerdict(overview.guard);
  if (troubled) return [nodes.reduce((worst, { look }) => (look.gravity > worst.gravity ? look : worst), inSync), need(troubled, nodes.length, "node")];
  if (down) return [stale, need(down, overview.replicas.length, "replica")];
  if (nodes.length === 0) return [unknown, "There are no nodes yet"];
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
  stale: "silent or cut off", disconnected: "stream has ended", no_agent: "never connected", shadow: "writes nothing",
};

function showStates(groups, live) {
  const size = (look) => groups.get(look)?.length ?? 0;
  const shown = states.filter((state) => state !== shadow || size(shadow) > 0 || filters.has("state", shadow.id));
  show(byId("states"), shown.map((state) => {
    const calm = state === behind ? size(updating) : 0;
    const loud = size(state) > 0;
    return html("button", {
      type: "button", class: `card tile ${loud ? state.id : "idle"}`, "data-key": state.id,
      "aria-pressed": String(filters.has("state", state.id)), title: state.meaning,
    },
    html("span", null, glyph(state), state.label),
    html("strong", null, live ? number(size(state) + calm) : absent),
    quiet(!live ? "unknown" : calm ? `${loud ? `${number(size(state))} overdue, ` : ""}${number(calm)} updating` : hints[state.id]));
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

function problem(node) {
  const [fault] = node.faults;
  if ([stale, disconnected].includes(lookOfNode(node))) return `last heard from ${ago(millis(node.reportAge))}`;
  if (node.error || !fault) return node.error;
  return `${fault.service}: ${fault.cause}${node.faultCount > 1 ? ` (and ${number(node.faultCount - 1)} more)` : ""}`;
}

function showNodes(selected, now, live) {
  const { worst } = overview;
  show(byId("shown"), `${number(worst.length)} of ${number(selected)}${filters.size ? " that match" : ""}`,
    filters.size > 0 && [" · ", html("a", { href: "#/" }, "Clear filters")]);
  byId("more").hidden = worst.length === selected || rows === mostRows;
  show(byId("nodes"), worst.map((node) => html("tr", null,
    html("td", null, html("a", { href: nodeLink(node.name), "data-key": node.name }, node.name)),
    html("td", null, badge(live ? lookOfNode(node) : unknown)),
    html("td", { class: "number" }, live ? duration(millis(node.lag)) : absent),
    html("td", { class: "number" }, live ? ago(now - Date.parse(node.lastSync)) : absent),
    [proxies[node.proxy], node.zone, `${node.mode} ${node.version}`.trim(), node.replica].map((text) => html("td", { class: "quiet" }, text || absent)),
    html("td", { class: "code clip", title: problem(node) }, problem(node)),
  )), worst.length === 0 && html("tr", null, html("td", { class: "empty", colspan: 9 }, "No node matches.")));
}

onPress(byId("states"), (id) => {
  const chosen = filters.getAll("state");
  filter("state", chosen.includes(id) ? chosen.filter((other) => other !== id) : [...chosen, id]);
});

byId("more").addEventListener("click", () => {
  rows = Math.min(4 * rows, mostRows);
  poll.start();
});
