// The reader's place. The address holds all that can be shared, and the browser's history the scroll and the focus.

import { byId } from "./dom.js";

history.scrollRestoration = "manual";

export const here = () => URL.parse(location.hash.slice(1), location.origin) ?? new URL(location.origin);

export const nodeLink = (name) => `#/nodes/${encodeURIComponent(name)}`;
export const serviceLink = (name) => `#/services/${name.split("/").map(encodeURIComponent).join("/")}`;

// change gives some of the address's parameters new lists of values. With "assign", Back undoes that.
export function change(parameters, how = "replace") {
  const { pathname, searchParams } = here();
  for (const [name, values] of Object.entries(parameters)) {
    searchParams.delete(name);
    values.filter(Boolean).forEach((value) => searchParams.append(name, value));
  }
  location[how](`#${pathname}${searchParams.size ? `?${searchParams}` : ""}`);
}

let awaited = new Set(); // the parts of a new page that have yet to show
let firstFocus;

// arrive begins a new page. Its place is restored once each part has been shown.
export function arrive(parts, focus) {
  [awaited, firstFocus] = [new Set(parts), focus];
}

export function shown(part) {
  if (!awaited.delete(part) || awaited.size > 0) return;
  const { scroll = 0, id, key } = history.state ?? {};
  const element = key ? byId(id)?.querySelector(`[data-key="${CSS.escape(key)}"]`) : byId(id);
  if (document.activeElement !== byId("search")) (element ?? firstFocus)?.focus({ preventScroll: true });
  scrollTo(0, scroll);
}

export function remember() {
  const focused = document.activeElement;
  if (awaited.size === 0) history.replaceState({ scroll: scrollY, id: focused.closest("[id]")?.id, key: focused.dataset.key }, "");
}

// Browsers limit how often the history may be written.
let timer;
for (const event of ["scroll", "focusin"]) {
  addEventListener(event, () => {
    clearTimeout(timer);
    timer = setTimeout(remember, 300);
  });
}
addEventListener("click", remember, { capture: true });
