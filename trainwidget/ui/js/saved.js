import { element } from "./dom.js";

/**
 * A style that hides the saved picture, for a view that has something to show in its place.
 * JupyterLab drops an image's alt text, so the picture also has its id in its data. VS Code keeps
 * only the output's plain text, as the alt text, and measures an output again once it is empty.
 * @param {string} [id]
 */
export function hidingPicture(id) {
  if (!id) return "";
  const escaped = CSS.escape(id);
  const picture = `img:is([src*="${escaped}"], [alt*="trainwidget chart ${escaped}"])`;
  const rules = [
    picture,
    `.tw-saved:has(+ ${picture})`,
    `.jp-OutputArea-child:has(${picture})`,
    // The output has no text until its first picture is drawn.
    `.output_container:has(.tw-dashboard canvas) + .output_container img[src^="blob:"]:not([alt]:not([alt=""]))`,
  ];
  return rules.map((rule) => `${rule} {display: none !important}`).join("\n");
}

/**
 * Writes into the picture's outputs, where the front end is JupyterLab's.
 * @param {Model} model @param {Record<string, string>} data
 */
function putPicture(model, data) {
  const alt = `trainwidget chart ${model.get("options").pictureId}`;
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? [])
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const output = outputs.get(i);
      const differs = () => Object.keys(data).some((kind) => data[kind] !== output.data[kind]);
      if (output.metadata["image/png"]?.alt === alt && differs())
        outputs.set(i, { output_type: "display_data", data, metadata: output.metadata });
    }
}

/** A reloaded page no longer takes the kernel's updates of an output. @param {{model: Model}} context */
export function keepPicture({ model }) {
  const put = () => putPicture(model, model.get("picture"));
  model.on("change:picture", put);
  put();
}

/**
 * The kernel spares a young run the cost of a picture. Until then, a save takes the page's charts.
 * @param {Model} model @param {() => import("./card.js").Card[]} cards @param {() => string} words
 * @param {AbortSignal} signal
 */
export function standInForPicture(model, cards, words, signal) {
  const saves = model.widget_manager?.context?.saveState;
  /** @param {unknown} _ @param {string} state */
  const saving = (_, state) => {
    const drawn = cards().filter(({ surface }) => surface.width);
    if (state !== "started" || model.get("picture")["text/plain"] || !drawn.length) return;
    // Readers of a PNG ignore what follows its end.
    const png = joined(drawn).replaceAll("=", "A") + model.get("options").pictureId;
    putPicture(model, { "image/png": png, "text/plain": words() });
  };
  saves?.connect(saving);
  signal.addEventListener("abort", () => saves?.disconnect(saving));
}

/** The charts where they stand, under their titles, in base64. @param {import("./card.js").Card[]} cards */
function joined(cards) {
  const boxes = cards.map(({ canvas }) => canvas.getBoundingClientRect());
  const [left, top] = [boxes[0].left, boxes[0].top - 30];
  const sheet = element("canvas");
  sheet.width = Math.max(...boxes.map((box) => box.right - left));
  sheet.height = Math.max(...boxes.map((box) => box.bottom - top));
  const pen = /** @type {CanvasRenderingContext2D} */ (sheet.getContext("2d"));
  const style = getComputedStyle(cards[0].root);
  pen.fillStyle = style.getPropertyValue("--tw-paper");
  pen.fillRect(0, 0, sheet.width, sheet.height);
  Object.assign(pen, { fillStyle: style.color, font: `600 ${style.fontSize} ${style.fontFamily}` });
  boxes.forEach(({ x, y, width, height }, i) => {
    pen.drawImage(cards[i].canvas, x - left, y - top, width, height);
    pen.fillText(cards[i].chart.title, x - left + 12, y - top - 8);
  });
  return sheet.toDataURL().split(",")[1];
}
