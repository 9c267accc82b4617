// Builds elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    // The page's policy allows no style attribute, but it allows setting a property.
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}

/** Leaves what has not changed alone, so that a selection in it survives. */
export function show(parent, ...children) {
  const old = parent.children;
  const isSame =
    old.length === children.length && children.every((child, at) => child.isEqualNode(old[at]));
  if (!isSame) parent.replaceChildren(...children);
}

export const rounded = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const percent = (share) => `${rounded(100 * share)}%`;

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
