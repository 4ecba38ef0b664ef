/**
 * Keeps `--tw-left` at the height that is left under the controls when the dashboard's top is at
 * the top of the notebook. The style sheet fits the first view and the curves beside it into that.
 * `--tw-curves` is the width of those curves.
 * @param {HTMLElement} root @param {HTMLElement} charts @param {AbortSignal} signal
 */
export function keepRoom(root, charts, signal) {
  const notebook = root.closest(".jp-WindowedPanel-outer");
  const measure = () => {
    const height = Math.min(notebook?.clientHeight || Infinity, innerHeight);
    const taken = charts.getBoundingClientRect().top - root.getBoundingClientRect().top;
    if (!root.offsetParent) return;
    root.style.setProperty("--tw-left", `${Math.floor(height - taken)}px`);
    root.style.setProperty("--tw-curves", `${charts.offsetWidth}px`);
  };
  // A change of size from within the observer's own call would be reported as an error.
  const observer = new ResizeObserver(() => requestAnimationFrame(measure));
  for (const each of [root, notebook, charts]) if (each) observer.observe(each);
  addEventListener("resize", measure, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
}
