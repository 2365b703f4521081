// Explanations, and the dialog that shows one Service on one node. Each opening has the node read its kernel back.

import { byId, html, quiet, show } from "./dom.js";
import { clock, count, words } from "./format.js";
import { held } from "./guard.js";
import { badge, behind, failing, inSync, proxies, unknown } from "./looks.js";
import { change, serviceLink } from "./place.js";
import { ask } from "./server.js";
import { conditions, field } from "./timeline.js";

// The server gives the node twenty seconds.
const patience = 30_000;
const mostEndpoints = 100;
const dialog = byId("explain");

let asking;
let explained; // the Service, while the dialog is open
let pushed = false; // whether the opening made an entry in the browser's history

export function openExplanation(service) {
  pushed = true;
  change({ explain: [service] }, "assign");
}

// followExplanation opens or closes the dialog, as the address says.
export async function followExplanation(node, service) {
  if (service === explained) return;
  asking?.abort();
  if (!(explained = service)) {
    pushed = false;
    dialog.close();
    return;
  }
  const { signal } = (asking = new AbortController());
  show(byId("explain-title"), html("a", { href: serviceLink(service) }, service), ` on ${node}`);
  show(byId("explanation"), html("p", { class: "empty" }, "The node is reading its kernel back…"));
  dialog.showModal();
  const content = await ask(`nodes/${encodeURIComponent(node)}/explain`, { service }, signal, patience).then(
    ({ data }) => data.services.map((service) => explanation(service, data.proxy)),
    ({ message }) => html("p", { class: "empty" }, `There is no explanation: ${message}`));
  if (!signal.aborted) show(byId("explanation"), content);
}

function kernelVerdict({ kernel, isolated, lastConfirmed }) {
  if (lastConfirmed) return badge(unknown, "What this node does is not known");
  if (!kernel || kernel.error) return badge(unknown, "The kernel could not be read");
  if (isolated) return badge(failing, "Its current rules are not in the kernel");
  return kernel.differences.length ? badge(failing, "The kernel differs") : badge(inSync, "The kernel agrees");
}

function explanation(service, proxy) {
  const findings = [service.kernel?.error, service.isolated, ...(service.kernel?.differences ?? []), ...service.problems].filter(Boolean);
  return html("ul", { class: "rows" },
    html("li", null, html("span", null, kernelVerdict(service)), quiet(`asked at ${clock(Date.now())}`), findings.map((text) => html("pre", null, text))),
    proxy in proxies && proxy !== "PROXY_SWITCHYARD" && html("li", null, `This node is served by: ${proxies[proxy]}. Below are Switchyard’s rules.`),
    !!service.lastConfirmed && lastConfirmed(service.lastConfirmed), frontends(service));
}

const row = (address, verdict, ...notes) =>
  html("tr", null, html("td", { class: "code" }, address), html("td", null, verdict), html("td", { class: "quiet wide" }, notes.filter(Boolean).join("; ")));

function lastConfirmed({ time, known, changes, fields, endpoints }) {
  if (!time) return html("li", null, "No confirmation from it is on record. Below is what it should do.");
  return html("li", null,
    html("p", null, `It has confirmed nothing since ${clock(time)}, and `,
      known ? `has missed ${count(changes, "change")} to this Service. This is what it last confirmed:` : "the history cannot say how the Service stood then."),
    html("table", { class: "endpoints" }, endpoints.map(({ address, node, before, after }) =>
      row(address, badge(before === after ? unknown : behind, conditions[before]), node, before !== after && `now ${conditions[after]}`))),
    fields.map((one) => html("p", { class: "code" }, `missed: ${field(one)}`)), html("p", null, "Below is what it should do."));
}

// frontends returns a list's items. Frontends that differ only in what is dialled share one.
export function frontends({ sourceRanges, frontends, frontendsOmitted }) {
  const alike = Map.groupBy(frontends, ({ withheld, paths, endpoints }) => JSON.stringify([withheld, paths, endpoints]));
  return [
    sourceRanges.length > 0 && html("li", null, `Its load-balancer IPs admit ${sourceRanges.join(", ")}.`),
    [...alike.values()].map(frontend),
    frontendsOmitted > 0 && html("li", null, quiet(`and ${count(frontendsOmitted, "more frontend")}`)),
  ];
}

const sources = { SOURCE_POD: "a pod", SOURCE_NODE: "the node", SOURCE_ELSEWHERE: "elsewhere" };

export const isUsed = ({ verdict }) => verdict.startsWith("VERDICT_USED");

function verdictBadge(endpoint) {
  const { verdict, onlyFrom } = endpoint;
  if (onlyFrom.length > 0) return badge(inSync, `used only from ${onlyFrom.map((source) => sources[source]).join(" and ")}`);
  if (endpoint.unconfirmed && isUsed(endpoint)) return badge(behind, "wanted");
  return isUsed(endpoint) ? badge(inSync, words(verdict)) : badge(unknown, `left out: ${words(verdict)}`);
}

function frontend(alike) {
  const [{ withheld, paths, endpoints, endpointsOmitted }] = alike;
  // Of too many, those that are not simply used are the ones to see.
  const listed = endpoints.length > mostEndpoints ? endpoints.toSorted((a, b) => isUsed(a) - isUsed(b)).slice(0, mostEndpoints) : endpoints;
  const rest = endpointsOmitted + endpoints.length - listed.length;
  return html("li", null,
    alike.map(({ kind, address, protocol }) => html("span", null, html("strong", { class: "code" }, address), " ", quiet(`${kind}, ${words(protocol).toUpperCase()}`))),
    !!withheld && html("pre", null, withheld),
    paths.map(({ source, outcome, sourceRewritten }) =>
      html("p", { class: "quiet" }, `From ${sources[source]}: ${words(outcome)}${sourceRewritten ? ", with the source rewritten" : ""}`)),
    html("table", { class: "endpoints" }, listed.map((endpoint) => row(endpoint.address, verdictBadge(endpoint),
      [endpoint.pod, endpoint.node].filter(Boolean).join(" on "), endpoint.scope, endpoint.hold && held(endpoint.hold)))),
    endpoints.length + rest === 0 && !withheld && html("p", { class: "quiet" }, "No slice has an endpoint for this port."),
    rest > 0 && html("p", { class: "quiet" }, `and ${count(rest, "more endpoint")}`));
}

byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  if (!explained || dialog.open) return;
  if (pushed) history.back();
  else change({ explain: [] });
});
