// A Service's page.

import { byId, html, quiet, show } from "./dom.js";
import { frontends, isUsed } from "./explain.js";
import { count, some } from "./format.js";
import { linkDown, linkUp } from "./link.js";
import { badge, behind, failing, inSync, shadow, stale, unknown } from "./looks.js";
import { arrive, shown } from "./place.js";
import { Poll } from "./server.js";
import { nodeLinks, showNoTimeline, showTimeline } from "./timeline.js";

const timeline = [byId("service-history"), byId("service-history-note")];

let name;

const polls = [
  new Poll({
    period: 3000,
    request: () => ["explain", { service: name }],
    onAnswer({ data }) {
      linkUp();
      render(data.services[0], data.stale ? "It may be out of date: this replica has lost the API server." : undefined);
    },
    onLoss(error) {
      render(undefined, error.status === 404 ? "There is no such Service, or it is not proxied." : "This page cannot tell how it is doing now.");
      if (error.status === 404) linkUp();
      else linkDown(error);
    },
  }),
  new Poll({
    period: 3000,
    request: () => ["history", { service: name, limit: 50 }],
    onAnswer({ data }) {
      showTimeline(...timeline, data, false);
      shown("history");
    },
    onLoss(error) {
      showNoTimeline(...timeline, error);
      shown("history");
    },
  }),
];

export function enter(newName) {
  name = newName;
  render(undefined, "Asking…");
  timeline.forEach((element) => show(element));
  byId("service").hidden = false;
  arrive(["service", "history"], byId("service-heading"));
  polls.forEach((poll) => poll.start());
}

export function follow() {}

export function leave() {
  polls.forEach((poll) => poll.stop());
  byId("service").hidden = true;
}

function judge({ frontends, differing, problems }) {
  const endpoints = frontends.flatMap(({ endpoints }) => endpoints);
  const used = new Set(endpoints.filter(isUsed).map(({ address }) => address.replace(/:\d+$/, ""))).size;
  const troubled = differing.filter(({ trouble }) => trouble).reduce((sum, { nodeCount }) => sum + nodeCount, 0);
  if (used === 0) return badge(failing, "No endpoint in use");
  if (troubled) return badge(stale, `In doubt on ${count(troubled, "node")}`);
  if (endpoints.some(({ hold }) => hold)) return badge(stale, "Endpoints in doubt");
  if (problems.length > 0) return badge(behind, count(problems.length, "problem"));
  return badge(inSync, `${count(used, "endpoint")} in use`);
}

function render(service, why) {
  document.title = `${name} · Switchyard`;
  show(byId("service-heading"), html("h1", null, name, service ? judge(service) : badge(unknown)),
    html("p", { class: "quiet" }, why ?? `As ${count(service.nodes, "node")} should forward it. A node’s own page can read its kernel back.`));
  byId("service-problems-card").hidden = !service?.problems.length && !service?.differing.length;
  byId("service-endpoints-card").hidden = !service;
  if (service) {
    show(byId("service-problems"), service.problems.map((text) => html("li", null, html("pre", null, text))),
      service.differing.map(({ difference, trouble, nodes, nodeCount }) => html("li", null,
        badge(trouble ? stale : shadow, count(nodeCount, "node")), html("span", { class: "gist" }, difference),
        html("p", null, quiet(some(nodeLinks(nodes), nodeCount - nodes.length))))));
    show(byId("service-endpoints"), frontends(service));
  }
  shown("service");
}
