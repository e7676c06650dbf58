// Everything on the page is built here, where a string can only become a text node.

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves what has not changed alone, so that it keeps its focus, selection and tooltip.
export function show(parent, nodes) {
  const old = parent.childNodes;
  if (old.length !== nodes.length || nodes.some((node, index) => !node.isEqualNode(old[index]))) {
    parent.replaceChildren(...nodes);
  }
}

export const number = (value) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
