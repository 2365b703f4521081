// Previous and Next. The address holds the tokens of the pages up to this one.

import { byId } from "./dom.js";
import { change, here } from "./place.js";

const tokens = () => here().searchParams.getAll("page");

export const pageToken = () => tokens().at(-1) ?? "";

// pager returns a function that takes the next page's token.
export function pager(previousId, nextId) {
  let nextToken = "";
  byId(previousId).addEventListener("click", () => change({ page: tokens().slice(0, -1) }));
  byId(nextId).addEventListener("click", () => nextToken && nextToken !== pageToken() && change({ page: [...tokens(), nextToken] }));
  return (token) => {
    nextToken = token;
    // Not the disabled attribute, which would take the focus away on the last page.
    byId(previousId).ariaDisabled = tokens().length === 0;
    byId(nextId).ariaDisabled = !token;
  };
}
