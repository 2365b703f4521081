// A node's page.

import { byId, html, quiet, show } from "./dom.js";
import { followExplanation } from "./explain.js";
import { absent, ago, bytes, count, duration, millis } from "./format.js";
import { linkDown, linkUp } from "./link.js";
import { badge, lookOfNode, proxies, unknown } from "./looks.js";
import { arrive, shown } from "./place.js";
import { Poll } from "./server.js";
import { enterView, followView, leaveView } from "./view.js";

let name;
let last; // answer

const poll = new Poll({
  period: 2000,
  request: () => [`overview/nodes/${encodeURIComponent(name)}`],
  onAnswer(answer) {
    last = answer;
    linkUp();
    const { status, troubled, cause } = answer.data;
    const look = lookOfNode(status, troubled);
    // Errors have a card of their own.
    render(look, cause && !status.error && !status.faultCount ? `${cause[0].toUpperCase()}${cause.slice(1)}.` : look.meaning);
    shown("node");
  },
  onLoss(error) {
    if (error.status === 404) {
      last = undefined;
      linkUp();
      render(unknown, "The fleet has no node of this name.");
    } else {
      render(unknown);
      linkDown(error);
    }
  },
});

export function enter(newName) {
  [name, last] = [newName, undefined];
  render(unknown, "Asking…");
  byId("node").hidden = false;
  arrive(["node", "view"], byId("node-heading"));
  poll.start();
  enterView(name);
}

export function follow(parameters) {
  followView(parameters);
  followExplanation(name, parameters.get("explain") ?? undefined);
}

export function leave() {
  poll.stop();
  leaveView();
  followExplanation();
  byId("node").hidden = true;
}

function render(look, meaning = look.meaning) {
  document.title = `${name} · Switchyard`;
  show(byId("node-heading"), html("h1", null, name, badge(look)), html("p", { class: "quiet" }, meaning));
  const node = last?.data.status;
  byId("facts").hidden = byId("view-card").hidden = !node;
  byId("errors-card").hidden = !node?.error && !node?.faultCount;
  if (!node) return;

  const current = (text) => look !== unknown && !!node.mode && text;
  show(byId("facts"), [
    ["Zone", node.zone],
    ["Served by", current(proxies[node.proxy])],
    ["Mode", node.mode],
    ["Version", node.version],
    ["Replica", node.replica],
    ["Health check", current(node.healthy ? "Passing" : "Not known to pass")],
    ["Lag", current(duration(millis(node.lag)))],
    ["Last sync", current(ago(last.now - Date.parse(node.lastSync)))],
    ["That sync took", duration(millis(node.lastSyncDuration))],
    ["Last report", current(ago(millis(node.reportAge)))],
    ["Sent on this stream", current(bytes(Number(node.sentBytes)))],
  ].map(([term, value]) => html("div", null, html("dt", null, term), html("dd", null, value || absent))));

  const entry = (subject, effect, cause) => html("li", null, html("strong", null, subject), quiet(effect), html("pre", null, cause));
  const unlisted = node.faultCount - node.faults.length;
  show(byId("errors"),
    !!node.error && entry("All Services", "the last sync failed", node.error),
    node.faults.map(({ service, kind, cause }) => entry(service, faultEffects[kind], cause)),
    unlisted > 0 && html("li", null, quiet(`and ${count(unlisted, "more fault")}`)));
}

const faultEffects = {
  KIND_ISOLATED: "its current rules are not in the kernel",
  KIND_HEALTH_PORT: "its health-check port cannot be bound",
};
