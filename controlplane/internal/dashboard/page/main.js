// Routing. The fragment names the page and all its choices, so that any view can be shared.

import { byId } from "./dom.js";
import * as fleet from "./fleet.js";
import * as node from "./node.js";
import { change, here, remember } from "./place.js";
import { SearchBox } from "./search.js";
import * as service from "./service.js";
import * as services from "./services.js";

// A page has enter(name, search) and leave(). follow(parameters) is called after enter, and whenever they change.
const routes = [[/^\/nodes\/([^/]+)$/, node], [/^\/services\/([^/]+\/[^/]+)$/, service], [/^\/services$/, services]];

let current; // { page, name }

const lists = (page) => page === fleet || page === services;

const search = new SearchBox("search", (text) => {
  if (lists(current.page)) change({ search: [text], page: [] });
  else location.assign(`#/?${new URLSearchParams({ search: text })}`);
});

function find(path) {
  const [pattern, page] = routes.find(([pattern]) => pattern.test(path)) ?? [/^/, fleet];
  try {
    return { page, name: decodeURIComponent(path.match(pattern)[1] ?? "") };
  } catch {
    return { page: fleet, name: "" }; // a damaged link leads to the fleet
  }
}

function route() {
  const { pathname, searchParams } = here();
  const { page, name } = find(pathname);
  if (page !== current?.page || name !== current.name) {
    current?.page.leave();
    current = { page, name };
    page.enter(name, search);
  }
  if (page === fleet) byId("back").hash = location.hash || "#/";
  if (page === services) byId("back-to-services").hash = location.hash;
  byId("to-services").ariaCurrent = page === services ? "page" : null;
  search.set((lists(page) && searchParams.get("search")) || "");
  page.follow(searchParams);
  remember();
}

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, dialog") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.input.select();
    search.input.focus();
  }
});

addEventListener("hashchange", route);
route();
