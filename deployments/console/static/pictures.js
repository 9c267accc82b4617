// Pictures that are pasted or dropped on the conversation, until they are sent.

import { byId, html } from "./dom.js";

const tray = byId("pictures");

/** A message's content: its text alone, or the waiting pictures and then the text. */
export function takeContent(text) {
  const urls = [...tray.querySelectorAll("img")].map((each) => each.src);
  tray.replaceChildren();
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return urls.length ? [...parts, { type: "text", text }] : text;
}

/** Returns a message's pictures to those that wait. */
export function putBack(content) {
  for (const { image_url } of Array.isArray(content) ? content : []) {
    if (image_url) waiting("the picture").append(picture(image_url.url));
  }
}

function waiting(name) {
  const button = html("button", { type: "button", "aria-label": `Remove ${name}`, onclick: () => button.remove() });
  return tray.appendChild(button);
}

/** The nodes that show a message's content. */
export const shown = (content) =>
  typeof content === "string" ? [content] : content.map((part) => part.text ?? picture(part.image_url.url));

const picture = (url) => html("img", { class: "picture", src: url, alt: "A picture" });

function attach(event, { files }) {
  const pictures = [...files].filter((file) => file.type.startsWith("image/"));
  if (pictures.length || event.type === "drop") event.preventDefault();
  for (const file of pictures) {
    const button = waiting(file.name);
    const reader = new FileReader();
    reader.addEventListener("load", () => button.append(picture(reader.result)));
    reader.readAsDataURL(file);
  }
}

const area = tray.closest(".conversation");
area.addEventListener("paste", (event) => attach(event, event.clipboardData));
area.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
area.addEventListener("drop", (event) => event.dataTransfer.files.length && attach(event, event.dataTransfer));
