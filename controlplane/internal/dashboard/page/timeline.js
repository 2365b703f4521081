// The history's entries, the newest first.

import { html, quiet, show } from "./dom.js";
import { clock, count, duration, millis, number, some } from "./format.js";
import { held } from "./guard.js";
import { badge, behind, failing, inSync, stale, unknown, updating } from "./looks.js";
import { nodeLink, serviceLink } from "./place.js";

// Under churn, a node's report may be this late.
const reportDelay = 7000;

export const conditions = {
  ENDPOINT_CONDITION_ABSENT: "absent", ENDPOINT_CONDITION_READY: "ready", ENDPOINT_CONDITION_UNREADY: "not ready",
  ENDPOINT_CONDITION_TERMINATING: "terminating", ENDPOINT_CONDITION_STOPPING: "terminating, not serving",
};
const changeKinds = { KIND_CREATED: "was created", KIND_DELETED: "was deleted" };
const nodeEvents = { KIND_AGENT_STARTED: "started its agent,", KIND_REPAIRED: "repaired its rules in", KIND_ZONE_CHANGED: "moved to zone" };

export const nodeLinks = (names) => names.flatMap((name, i) => [i > 0 && ", ", html("a", { href: nodeLink(name), "data-key": name }, name)]);

export const field = ({ name, before, after }) => (before ? `${name}: ${before} → ${after || "not set"}` : [name, after].filter(Boolean).join(": "));

const transition = ({ before, after }) => (before === after ? `${conditions[after]}, with another node, pod or hint` : `${conditions[before]} → ${conditions[after]}`);

function arrivalBadge(arrival, age) {
  if (!arrival) return quiet("no node had to follow");
  const { nodes, pending, all, partial } = arrival;
  if (partial) return badge(unknown, `${count(nodes - pending, "node")} on record`);
  if (pending === 0) return badge(inSync, `${count(nodes, "node")} in ${duration(millis(all))}`);
  return badge(age < reportDelay ? updating : behind, `${number(nodes - pending)} of ${count(nodes, "node")}`);
}

function arrivalDetail({ half, pending, slowest, partial }) {
  const late = slowest.filter(({ took }) => !took).map(({ node }) => node);
  return html("p", { class: "quiet" }, partial && "A replica has no record of it. ", !!half && `Half in ${duration(millis(half))}. `,
    pending > 0 ? ["Not confirmed by ", some(nodeLinks(late), pending - late.length)]
      : slowest.length > 0 && ["Slowest: ", slowest.map(({ node, took }, i) => [i > 0 && ", ", nodeLinks([node]), ` ${duration(millis(took))}`])]);
}

function change({ service, kind, fields, endpoints, endpointCount, withoutEndpoints, arrival }, age, brief) {
  const gist = changeKinds[kind] ?? [...fields.map(({ name }) => name), endpointCount > 0 && count(endpointCount, "endpoint")].filter(Boolean).join(", ") + " changed";
  return [
    html("span", { class: "gist" }, brief && [html("a", { href: serviceLink(service), "data-key": service }, html("strong", null, service)), " "], gist),
    withoutEndpoints && badge(failing, "no endpoint left"), arrivalBadge(arrival, age),
    !brief && html("div", { class: "detail" },
      fields.map((one) => html("p", { class: "code" }, field(one))),
      endpoints.map((one) => html("p", null, html("span", { class: "code" }, one.address), ` ${transition(one)} `, quiet([one.pod, one.node].filter(Boolean).join(" on ")))),
      endpointCount > endpoints.length && html("p", { class: "quiet" }, `and ${number(endpointCount - endpoints.length)} more`),
      !!arrival && arrivalDetail(arrival)),
  ];
}

function other({ stateChange: states, nodeEvent: event, holdBegan, holdEnded, outage }) {
  const gist = (...children) => html("span", { class: "gist" }, children);
  if (states) return gist(some(nodeLinks(states.nodes.slice(0, 2)), states.nodeCount - Math.min(states.nodes.length, 2)), `: ${states.before} → ${states.after}`);
  if (event) return gist(nodeLinks([event.node]), ` ${nodeEvents[event.kind]} ${event.detail || "none"}`);
  if (holdBegan) return [gist(`${count(holdBegan.endpoints, "endpoint")} ${held(holdBegan)}`), badge(stale, "hold")];
  if (holdEnded) return gist(`The hold for ${holdEnded.subject} has ended`);
  if (outage) return [gist(`${number(outage.services)} of ${count(outage.outOf, "Service")} have lost all their endpoints`), badge(failing, "outage")];
  return gist("An entry that only a newer page can show");
}

// showTimeline fills a list, and a note on what the history covers. brief is for a list of many Services.
export function showTimeline(list, note, { entries, now, reachesBackTo, unaskedReplicas }, brief) {
  show(note, `on record since ${clock(reachesBackTo)}`, unaskedReplicas.length > 0 && `; the nodes of ${unaskedReplicas.join(", ")} are not counted`);
  show(list, entries.toReversed().map((entry) => html("li", null, html("time", { class: "quiet code", datetime: entry.time }, clock(entry.time)),
    entry.change ? change(entry.change, Date.parse(now) - Date.parse(entry.time), brief) : other(entry))),
  entries.length === 0 && html("li", { class: "quiet" }, "No change is on record."));
}

export function showNoTimeline(list, note, { message }) {
  show(note);
  show(list, html("li", { class: "quiet" }, `The history cannot be read: ${message}`));
}
