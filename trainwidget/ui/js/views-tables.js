import { element } from "./dom.js";
import { clamp } from "./scale.js";

/** @param {string} text @param {"row" | "col"} scope */
function tableHeading(text, scope) {
  return Object.assign(element("th", "", element("span", "", text)), { scope, title: text });
}

/** Rows are the true classes. A cell is as deep as its share of the row. @param {Matrix} matrix */
export function matrixTable({ classes, counts, totals }) {
  const rows = counts.map((row, truth) => {
    const cells = row.map((count, guess) => {
      const cell = element("td", truth === guess ? "tw-right" : "", count ? String(count) : "");
      cell.style.setProperty("--tw-share", String(Math.sqrt(count / (totals[truth] || 1))));
      cell.title = `true ${classes[truth]}, predicted ${classes[guess]}: ${count}`;
      return cell;
    });
    return element("tr", "", tableHeading(classes[truth], "row"), ...cells);
  });
  const head = element(
    "tr",
    "",
    element("td"),
    ...classes.map((name) => tableHeading(name, "col")),
  );
  const table = element("table", "", element("thead", "", head), element("tbody", "", ...rows));
  const longest = Math.min(Math.max(...classes.map((name) => name.length)), 12);
  table.classList.toggle("tw-upright", longest * classes.length > 36);
  table.style.setProperty("--tw-classes", String(classes.length));
  table.style.setProperty("--tw-longest", String(longest));
  const across = element("div", "tw-matrix-across", "predicted");
  return element("div", "tw-matrix", across, element("div", "tw-matrix-up", "true"), table);
}

/** @param {string} text @param {number} share of the cell that the bar fills */
function barCell(text, share, classes = "") {
  const bar = element("span", `tw-layer-bar ${classes}`);
  bar.style.width = `${100 * clamp(share, 0, 1)}%`;
  return element("td", "", element("div", "tw-layer-cell", bar, element("span", "", text)));
}

/** The bar runs from 1e-8 to 1. @param {number | null} value */
function sizeCell(value) {
  if (!value) return barCell(value === null ? "–" : "0", 0);
  return barCell(value.toExponential(1).replace("e+", "e"), Math.log10(value) / 8 + 1);
}

/** @param {LayerRow[]} layers */
export function layersTable(layers) {
  const names = ["layer", "gradient", "update / weight", "dead units"];
  const rows = layers.map(({ name, kind, frozen, gradient, update, dead }) => {
    const sizes = frozen
      ? [Object.assign(element("td", "tw-aside", "frozen"), { colSpan: 2 })]
      : [sizeCell(gradient), sizeCell(update)];
    const share = dead === null ? "–" : `${Math.round(100 * dead)}%`;
    const heading = tableHeading(name, "row");
    heading.append(" ", element("span", "tw-aside", kind));
    return element("tr", "", heading, ...sizes, barCell(share, dead ?? 0, "tw-dead"));
  });
  const head = element("tr", "", ...names.map((name) => tableHeading(name, "col")));
  const table = element(
    "table",
    "tw-layers",
    element("thead", "", head),
    element("tbody", "", ...rows),
  );
  table.style.setProperty("--tw-lines", String(rows.length));
  return table;
}
