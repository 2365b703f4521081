// A node's view: its Services, a page at a time.

import { byId, html, onPress, quiet, show } from "./dom.js";
import { openExplanation } from "./explain.js";
import { count, duration, millis, number, words } from "./format.js";
import { pager, pageToken } from "./pager.js";
import { change, serviceLink, shown } from "./place.js";
import { SearchBox } from "./search.js";
import { Poll } from "./server.js";

const pageSize = 50;
const mostEndpoints = 8;
const search = new SearchBox("view-search", (text) => change({ search: [text], page: [] }));
const showPages = pager("previous", "next");

let node;
let text = "";

const poll = new Poll({
  period: 4000,
  request: () => [`nodes/${encodeURIComponent(node)}/snapshot`, { search: text, page_size: pageSize, page_token: pageToken() }],
  onAnswer: ({ data }) => render(data),
  onLoss: ({ message }) => showInstead(`The view cannot be read: ${message}`),
});

export function enterView(name) {
  node = name;
  search.input.blur();
  search.found();
  showInstead("Asking…");
}

export function followView(parameters) {
  search.set((text = parameters.get("search") ?? ""));
  poll.start();
}

export const leaveView = () => poll.stop();

function showInstead(text) {
  show(byId("view-summary"));
  show(byId("view"), html("tr", null, html("td", { class: "empty", colspan: 5 }, text)));
}

function render({ summary, services, nextPageToken }) {
  showPages(nextPageToken);
  if (services.length === 0) showInstead(text ? "No Service matches." : "There are no Services.");
  else show(byId("view"), services.map(rows));
  show(byId("view-summary"), [
    ...summary.addresses, `digest ${summary.digest.slice(0, 12)}`,
    !summary.nodeExists && "no such Node in the API",
    summary.stale && "may be out of date: this replica has lost the API server",
  ].filter(Boolean).join(" · "));
  const names = [...new Set(services.map(({ name }) => name))];
  const whole = !nextPageToken && !pageToken();
  search.found(text, count(names.length, "Service") + (whole ? "" : " on this page"), whole && names.length === 1 && (() => openExplanation(names[0])));
  shown("view");
}

function traits(service) {
  return [
    service.family,
    service.internalTrafficPolicy === "Local" && "internal policy Local",
    service.externalTrafficPolicy === "Local" && "external policy Local",
    service.affinity && `affinity ${duration(millis(service.affinity))}`,
    service.restricted && `only from ${service.sourceRanges.join(", ") || "nobody"}`,
  ].filter(Boolean).join(" · ");
}

function endpoints(label, addresses) {
  const rest = addresses.length - mostEndpoints;
  return html("div", { class: "chips" }, label && quiet(label),
    addresses.slice(0, mostEndpoints).map((address) => html("code", null, address)),
    rest > 0 && quiet(`and ${number(rest)} more`), addresses.length === 0 && html("strong", null, "none"));
}

const hints = { LAYER_ZONE: "by zone hints", LAYER_NODE: "by node hints" };

function rows(service) {
  const local = [service.internalTrafficPolicy, service.externalTrafficPolicy].includes("Local");
  const tall = { rowspan: service.ports.length };
  return service.ports.map((port, i) => html("tr", null,
    i === 0 && html("td", tall, html("a", { href: serviceLink(service.name), "data-key": `to ${service.name}` }, html("strong", null, service.name)), html("p", { class: "quiet traits" }, traits(service))),
    html("td", null, port.name, " ", quiet(words(port.protocol).toUpperCase())),
    html("td", null, port.frontends.map(({ kind, address }) => html("p", null, html("span", { class: "code" }, address), " ", quiet(kind)))),
    html("td", null, endpoints(hints[port.selectedBy], port.clusterEndpoints), local && endpoints("on this node", port.localEndpoints)),
    i === 0 && html("td", tall, html("button", { type: "button", "data-key": service.name, "aria-label": `Explain ${service.name}` }, "Explain")),
  ));
}

onPress(byId("view"), openExplanation);
