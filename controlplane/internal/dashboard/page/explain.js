// The dialog that explains one Service on one node. Each opening has the node read its kernel back.

import { byId, html, quiet, show } from "./dom.js";
import { clock, count, words } from "./format.js";
import { held } from "./guard.js";
import { badge, failing, inSync, proxies, unknown } from "./looks.js";
import { ask } from "./server.js";

// The server gives the node twenty seconds.
const patience = 30_000;
const dialog = byId("explain");
let asking;

export async function explain(node, service) {
  const { signal } = (asking = new AbortController());
  show(byId("explain-title"), `${service} on ${node}`);
  show(byId("explanation"), html("p", { class: "empty" }, "The node is reading its kernel back…"));
  dialog.showModal();
  const content = await ask(`nodes/${encodeURIComponent(node)}/explain`, { service }, signal, patience).then(
    ({ data }) => data.services.map((service) => explanation(service, data.proxy)),
    ({ message }) => html("p", { class: "empty" }, `There is no explanation: ${message}`));
  if (!signal.aborted) show(byId("explanation"), content);
}

export const closeExplanation = () => dialog.close();

function kernelVerdict({ kernel, isolated }) {
  if (!kernel || kernel.error) return badge(unknown, "The kernel could not be read");
  if (isolated) return badge(failing, "Its current rules are not in the kernel");
  return kernel.differences.length ? badge(failing, "The kernel differs") : badge(inSync, "The kernel agrees");
}

function explanation(service, proxy) {
  const findings = [service.kernel?.error, service.isolated, ...(service.kernel?.differences ?? []), ...service.problems].filter(Boolean);
  return html("ul", { class: "rows" },
    html("li", null, html("span", null, kernelVerdict(service)), quiet(`asked at ${clock(Date.now())}`), findings.map((text) => html("pre", null, text))),
    proxy in proxies && proxy !== "PROXY_SWITCHYARD" && html("li", null, `This node is served by: ${proxies[proxy]}. Below are Switchyard’s rules.`),
    service.sourceRanges.length > 0 && html("li", null, `Its load-balancer IPs admit ${service.sourceRanges.join(", ")}.`),
    service.frontends.map(frontend),
    service.frontendsOmitted > 0 && html("li", null, quiet(`and ${count(service.frontendsOmitted, "more frontend")}`)));
}

const sources = { SOURCE_POD: "a pod", SOURCE_NODE: "the node", SOURCE_ELSEWHERE: "elsewhere" };

function frontend({ kind, address, protocol, withheld, paths, endpoints, endpointsOmitted }) {
  return html("li", null,
    html("strong", { class: "code" }, address), quiet(`${kind}, ${words(protocol).toUpperCase()}`),
    !!withheld && html("pre", null, withheld),
    paths.map(({ source, outcome, sourceRewritten }) =>
      html("p", { class: "quiet" }, `From ${sources[source]}: ${words(outcome)}${sourceRewritten ? ", with the source rewritten" : ""}`)),
    html("table", null, endpoints.map(({ address, node, verdict, hold }) => html("tr", null,
      html("td", { class: "code" }, address), html("td", { class: "quiet wide" }, node),
      html("td", null, verdict.startsWith("VERDICT_USED") ? badge(inSync, words(verdict)) : badge(unknown, `left out: ${words(verdict)}`),
        !!hold && html("p", { class: "quiet" }, held(hold)))))),
    endpointsOmitted > 0 && html("p", { class: "quiet" }, `and ${count(endpointsOmitted, "more endpoint")}`));
}

byId("close").addEventListener("click", closeExplanation);
dialog.addEventListener("close", () => asking.abort());
