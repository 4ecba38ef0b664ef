/**
 * Shows a widget with no kernel. Its first request is answered with the frame that the page holds,
 * and later ones with the samples that its sliders ask for.
 * @param {{render(context: {model: Model, el: HTMLElement}): unknown}} shown
 */
export function showSaved(shown) {
  const { frame, points, options, samples = {} } = JSON.parse(
    document.getElementById("tw-data")?.textContent ?? "",
  );
  const bytes = Uint8Array.from(atob(points), (letter) => letter.charCodeAt(0));
  /** @type {((frame: object, buffers: Bytes[]) => void)[]} */
  const listeners = [];
  let number = 0;
  /** @type {Model} */
  const model = {
    get: () => options,
    on: (event, listener) => event === "msg:custom" && listeners.push(listener),
    off: () => {},
    /** @param {any} message */
    send({ type, view, picks = {} }) {
      if (type !== "ask") return;
      const cards = Object.entries(samples).map(([name, all]) => {
        /** @type {number[]} */
        const steps = all.map((/** @type {{step: number}} */ { step }) => step);
        return { name, steps, shown: all.at(steps.indexOf(picks[name])) };
      });
      const news = { ...(number ? {} : frame), samples: cards };
      const answer = { ...news, view, number: number++, answer: true };
      setTimeout(() => listeners.forEach((listener) => listener(answer, [bytes])));
    },
  };
  shown.render({ model, el: /** @type {HTMLElement} */ (document.getElementById("tw-root")) });
}
