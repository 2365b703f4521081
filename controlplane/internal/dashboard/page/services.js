// The list of Services.

import { byId, html, quiet, show } from "./dom.js";
import { count, number } from "./format.js";
import { linkDown, linkUp } from "./link.js";
import { badge, behind, failing, inSync, unknown } from "./looks.js";
import { pager, pageToken } from "./pager.js";
import { arrive, serviceLink, shown } from "./place.js";
import { Poll } from "./server.js";

const pageSize = 50;
const showPages = pager("services-previous", "services-next");

let search;
let text = "";
let last = []; // Services

const poll = new Poll({
  period: 4000,
  request: () => ["services", { search: text, page_size: pageSize, page_token: pageToken() }],
  onAnswer({ data: { services, total, nextPageToken } }) {
    linkUp();
    document.title = "Services · Switchyard";
    show(byId("services-total"), `${number(total)}${text ? " that match" : ""}`);
    showPages(nextPageToken);
    render((last = services), true);
    search.found(text, count(total, "Service"), total === 1 && services[0] && (() => location.assign(serviceLink(services[0].name))));
    shown("services");
  },
  onLoss(error) {
    render(last, false);
    linkDown(error);
  },
});

export function enter(_, box) {
  search = box;
  arrive(["services"]);
}

export function follow(parameters) {
  text = parameters.get("search") ?? "";
  poll.start();
}

export function leave() {
  poll.stop();
  byId("services").hidden = true;
}

export function serviceBadge({ endpoints, ready, problems }) {
  return badge(ready === 0 ? failing : problems > 0 ? behind : inSync, `${number(ready)} of ${number(endpoints)} ready${problems ? `, ${count(problems, "problem")}` : ""}`);
}

function render(services, live) {
  byId("services").hidden = !live && services.length === 0;
  show(byId("service-list"), services.map((service) => html("tr", null,
    html("td", null, html("a", { href: serviceLink(service.name), "data-key": service.name }, service.name)),
    html("td", null, live ? serviceBadge(service) : badge(unknown)),
    html("td", { class: "wide" }, html("div", { class: "chips" }, service.frontends.map(({ kind, address }) => html("span", null, html("code", null, address), " ", quiet(kind))))),
  )), services.length === 0 && html("tr", null, html("td", { class: "empty", colspan: 3 }, text ? "No Service matches." : "There are no Services.")));
}
