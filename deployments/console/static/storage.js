// Keeps the conversation and the form in this tab, so that a reload loses neither.

import { byId } from "./dom.js";

const KEY = "lockstep-playground-1";

export const stored = () => JSON.parse(sessionStorage.getItem(KEY)) ?? { fields: {}, turns: [] };

/** A browser has room for a few megabytes. Tokens' alternatives take the most, so they go first. */
export function store(state) {
  const fits = [null, (key, value) => (key === "alternatives" ? [] : value)].some((replacer) => {
    try {
      sessionStorage.setItem(KEY, JSON.stringify(state, replacer));
      return true;
    } catch {
      return false;
    }
  });
  byId("unsaved").hidden = fits;
}
