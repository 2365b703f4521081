// Building and updating elements. Strings only ever become text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

// An attribute or a child that is false, null or undefined is left out.
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const present = (value) => value !== false && value !== null && value !== undefined;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (present(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(present));
  return element;
}

export const quiet = (...children) => html("span", { class: "quiet" }, children);

// show makes an element hold these children. It changes only what differs, so that
// an update costs the reader neither the selected text nor the focus.
export function show(element, ...children) {
  const key = element.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  mergeChildren(element, html("div", null, children));
  if (key !== undefined && document.activeElement.dataset.key !== key) {
    element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  }
}

function mergeChildren(element, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((child, i) => (element.childNodes[i] ? merge(element.childNodes[i], child) : element.append(child)));
  while (element.childNodes.length > wanted.length) element.lastChild.remove();
}

function merge(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeName !== model.nodeName || node.nodeType === Node.TEXT_NODE) {
    node.replaceWith(model);
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  mergeChildren(node, model);
}

// onPress calls act with the key of whichever button inside an element is pressed.
export function onPress(element, act) {
  element.addEventListener("click", ({ target }) => {
    const button = target.closest("button[data-key]");
    if (button) act(button.dataset.key);
  });
}
