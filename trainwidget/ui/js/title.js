// Each dashboard has its own copy of this module, so the title itself says what was added.
const ADDED_TO_TITLE = /^\((Finished|Stopped|Failed|Needs attention)\) /;

/**
 * While the tab is hidden, its title says that the run has ended or wants attention.
 * @param {Model} model @param {AbortSignal} signal
 */
export function announceInTitle(model, signal) {
  const write = (/** @type {string} */ word) => {
    const title = (word && `(${word}) `) + document.title.replace(ADDED_TO_TITLE, "");
    if (title !== document.title) document.title = title;
  };
  const changed = () => document.hidden && write(model.get("attention"));
  model.on("change:attention", changed);
  document.addEventListener("visibilitychange", () => document.hidden || write(""), { signal });
  signal.addEventListener("abort", () => {
    model.off("change:attention", changed);
    write("");
  });
}
