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
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}

/** Leaves what has not changed alone, so that a selection in it survives. */
export function show(parent, children) {
  const old = [...parent.children];
  children.forEach((child, at) => {
    if (!old[at]) parent.append(child);
    else if (!child.isEqualNode(old[at])) old[at].replaceWith(child);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}

export const rounded = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/** Only all is 100%, and only none is 0%. */
export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${share > 0.99 && share < 1 ? (100 * share).toFixed(1) : rounded(100 * share)}%`;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
