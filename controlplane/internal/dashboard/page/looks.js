// How each state is shown. Each has a shape and a word, so that none depends on its colour.

import { html, svg } from "./dom.js";

// Shapes fill a 10 by 10 box, by the even-odd rule. The quiet ones are smaller.
const shapes = {
  square: "M2.5 1.25h5q1.25 0 1.25 1.25v5q0 1.25-1.25 1.25h-5q-1.25 0-1.25-1.25v-5q0-1.25 1.25-1.25z",
  dot: "M5 1.5a3.5 3.5 0 1 0 0 7a3.5 3.5 0 1 0 0-7z",
  triangle: "M5 0l5 9.5h-10z",
  cross: "M0 2l2-2l3 3l3-3l2 2l-3 3l3 3l-2 2l-3-3l-3 3l-2-2l3-3z",
  diamond: "M5 0l5 5l-5 5l-5-5z",
  ring: "M5 0a5 5 0 1 0 0 10a5 5 0 1 0 0-10zM5 2.5a2.5 2.5 0 1 1 0 5a2.5 2.5 0 1 1 0-5z",
  dash: "M0 3.5h10v3h-10z",
  half: "M5 1a4 4 0 1 0 0 8a4 4 0 1 0 0-8zM5 2.25a2.75 2.75 0 0 1 0 5.5z",
  frame: "M1.25 1.25h7.5v7.5h-7.5zM2.5 2.5v5h5v-5z",
};

// A look's gravity orders the map. Any above zero needs attention.
const look = (id, label, shape, gravity, meaning) => ({ id, label, shape: shapes[shape], gravity, meaning });

// In the order of NodeState's numbers, which start at 1.
export const states = [
  look("in_sync", "In sync", "square", 0, "Its kernel holds the current view."),
  look("behind", "Behind", "triangle", 1, "A change has not reached its kernel."),
  look("failing", "Failing", "cross", 5, "Its kernel writes fail, for all Services or for some."),
  look("stale", "Stale", "diamond", 4, "Its agent is silent, or its replica is cut off. Its rules may be old."),
  look("disconnected", "Disconnected", "ring", 3, "Its agent’s stream has ended. Its last rules stay in place."),
  look("no_agent", "No agent", "dash", 2, "No replica knows of an agent for it."),
  look("shadow", "Shadow", "half", 0, "Its agent follows the view and writes nothing."),
];
export const [inSync, behind, failing, stale, disconnected, noAgent, shadow] = states;

// Whose rules take a node's new connections.
export const proxies = {
  PROXY_KUBE_PROXY: "kube-proxy", PROXY_STANDBY: "kube-proxy, until it stops", PROXY_BOTH: "Switchyard, beside kube-proxy",
  PROXY_DRAINING: "Switchyard, draining IPVS", PROXY_SWITCHYARD: "Switchyard", PROXY_NONE: "None found",
};

// Every node is behind for a moment at every change, which is no cause for alarm.
export const updating = look("updating", "Updating", "dot", 0, "A change is on its way to its kernel.");
export const unknown = look("unknown", "Unknown", "frame", 6, "This page cannot tell how it is doing now.");
export const faulty = look("faulty", "In sync, with a fault", "triangle", 1, "Its kernel holds the current view, and its agent reports a fault.");
export const looks = [...states, updating, faulty, unknown];

// The server says whether a node is troubled, by the rules of `switchyard status`.
export function lookOf(state, troubled) {
  if (state === behind && !troubled) return updating;
  return state === inSync && troubled ? faulty : (state ?? unknown);
}

export const lookOfNode = (node, troubled) => lookOf(states.find(({ id }) => `NODE_STATE_${id.toUpperCase()}` === node.state), troubled);

export const glyph = ({ id, shape }) =>
  svg("svg", { class: `glyph ${id}`, viewBox: "0 0 10 10", "aria-hidden": true }, svg("path", { d: shape }));

export const badge = (look, label = look.label) => html("span", { class: `badge ${look.id}` }, glyph(look), label);
