import { tickText } from "./format.js";
import { axisOf, ticksOf } from "./scale.js";
import { drawAxes, write } from "./sheet.js";

/** @param {string} text in base64 */
export function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8ClampedArray(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/**
 * Makes room for the names of both axes, and draws them with their ticks.
 * @param {Sheet} sheet @param {Span} across @param {Span} up @param {[string, string]} names
 * @returns {[Axis, Axis]}
 */
export function drawViewAxes(sheet, across, up, [nameAcross, nameUp]) {
  const { pen, theme } = sheet;
  const em = theme.size;
  if (nameAcross) sheet.bottom -= Math.round(1.2 * em);
  const y = axisOf(up, [sheet.bottom, sheet.top], false);
  const ticksUp = ticksOf(y, Math.max((sheet.bottom - sheet.top) / (2.8 * em), 3));
  const widest = Math.max(0, ...ticksUp.map((tick) => pen.measureText(tickText(tick)).width));
  sheet.left = Math.round(Math.max(widest, 2 * em) + (nameUp ? 2.9 : 1.4) * em);
  const x = axisOf(across, [sheet.left, sheet.right], false);
  const ticksAcross = ticksOf(x, Math.max((sheet.right - sheet.left) / (4 * em), 3));
  drawAxes(
    sheet,
    ticksAcross.map((tick) => [x.at(tick), tickText(tick)]),
    ticksUp.map((tick) => [y.at(tick), tickText(tick)]),
  );
  write(sheet, nameAcross, (sheet.left + sheet.right) / 2, sheet.bottom + 2.45 * em, "center");
  pen.save();
  pen.translate(1.2 * em, (sheet.top + sheet.bottom) / 2);
  pen.rotate(-Math.PI / 2);
  write(sheet, nameUp, 0, 0, "center");
  pen.restore();
  return [x, y];
}
