// The list of replicas.

import { byId, html, quiet, show } from "./dom.js";
import { ago, count, millis } from "./format.js";
import { badge, behind, disconnected, inSync, noAgent, stale, unknown } from "./looks.js";

const replicaLooks = {
  REPLICA_STATE_SERVING: [inSync, "Serving"],
  REPLICA_STATE_NOT_READY: [behind, "Not ready"],
  REPLICA_STATE_STALE: [stale, "No API server"],
  REPLICA_STATE_UNREACHABLE: [disconnected, "Unreachable"],
  REPLICA_STATE_MISSING: [noAgent, "Missing"],
};

export const isServing = ({ state }) => state === "REPLICA_STATE_SERVING";

export function showReplicas(replicas, live) {
  show(byId("replicas"), replicas.map((replica) => {
    const target = `#/?${new URLSearchParams({ search: replica.name })}`;
    const cutOff = replica.state === "REPLICA_STATE_STALE";
    const missing = replica.state === "REPLICA_STATE_MISSING";
    return html("li", null,
      missing
        ? html("span", { class: "clip" }, replica.name)
        : html("a", { class: "clip", href: target, title: `${replica.address} ${replica.version}`, "data-key": replica.name }, replica.name),
      live && !replica.error && quiet(count(replica.streams, "agent")),
      badge(...((live && replicaLooks[replica.state]) || [unknown])),
      live && cutOff && html("p", { class: "quiet" }, `It last heard from the API server ${ago(millis(replica.contactAge))}.`),
      live && !!replica.error && html("p", { class: "code quiet" }, replica.error));
  }));
}
