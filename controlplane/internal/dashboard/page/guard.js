// What the endpoint guard has found.

import { byId, html, quiet, show } from "./dom.js";
import { ago, count, duration, millis } from "./format.js";

const mostHolds = 5;

const reasons = {
  REASON_KUBELET_LOST: (node) => `the kubelet of ${node} is lost, and its agent is not`,
  REASON_KUBELET_RETURNING: (node) => `the kubelet of ${node} is back, and has yet to report on its pods`,
  REASON_AWAITING_NODE: (node) => `it was the last, and the news of ${node} may be late`,
  REASON_SLICES_VANISHED: (service) => `the slices of ${service} have vanished`,
};

export const held = ({ enforced, timeLeft, reason, subject }) =>
  `${enforced ? "held" : "would be held"} for at most ${duration(millis(timeLeft))} more, because ${reasons[reason]?.(subject) ?? `of ${subject}`}`;

export function showGuard(guard) {
  byId("guard-card").hidden = !guard;
  if (!guard) return;
  const { outage, holds, holdCount } = guard;
  show(byId("guard"),
    !!outage && html("li", null, html("span", null, `Without endpoints: ${outage.examples.join(", ")}${outage.services > outage.examples.length ? " and more" : ""}`), quiet(ago(millis(outage.age)))),
    holds.slice(0, mostHolds).map((hold) => html("li", null, `${count(hold.endpoints, "endpoint")} ${held(hold)}`)),
    holdCount > mostHolds && html("li", null, quiet(`and ${count(holdCount - mostHolds, "more hold")}`)));
}
