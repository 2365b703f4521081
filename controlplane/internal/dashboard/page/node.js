// A node's page.

import { byId, html, quiet, show } from "./dom.js";
import { closeExplanation } from "./explain.js";
import { absent, ago, bytes, count, duration, millis } from "./format.js";
import { linkDown, linkUp } from "./link.js";
import { badge, lookOfNode, proxies, unknown } from "./looks.js";
import { Poll } from "./server.js";
import { enterView, leaveView } from "./view.js";

export const nodeLink = (name) => `#/nodes/${encodeURIComponent(name)}`;

let name;
let last; // answer

const poll = new Poll({
  period: 2000,
  request: () => [`nodes/${encodeURIComponent(name)}`],
  onAnswer(answer) {
    last = answer;
    linkUp();
    render(lookOfNode(answer.data));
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
  byId("node-heading").focus();
  poll.start();
  enterView(name);
}

export function leave() {
  poll.stop();
  leaveView();
  closeExplanation();
  byId("node").hidden = true;
}

function render(look, meaning = look.meaning) {
  document.title = `${name} · Switchyard`;
  show(byId("node-heading"), html("h1", null, name, badge(look)), html("p", { class: "quiet" }, meaning));
  const node = last?.data;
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
