import { element, setText } from "./dom.js";
import { stepText } from "./format.js";
import { BoundaryPicture } from "./views-boundary.js";
import { PanelsPicture } from "./views-panels.js";
import { layersTable, matrixTable } from "./views-tables.js";

/** One view: its title, its picture, and what that shows in words. */
class ViewCard {
  title = element("span", "tw-title");
  keys = element("span", "tw-view-keys");
  body = element("div", "tw-view-body");
  caption = element("span", "tw-view-caption");
  step = element("span", "tw-view-step");
  image = element("img");
  root = element(
    "section",
    "tw-view",
    element("div", "tw-card-head", this.title, this.keys),
    this.body,
    element("div", "tw-view-foot", this.caption, this.step),
  );
  /** @type {Plane | null} */
  plane = null;
  /** @type {ViewScene | null} */
  scene = null;
  stale = false;

  /** @param {string[]} palette @param {() => void} redraw */
  constructor(palette, redraw) {
    const stale = () => {
      this.stale = true;
      redraw();
    };
    this.boundary = new BoundaryPicture(palette, stale);
    this.panels = new PanelsPicture(palette, stale);
  }

  /** @param {ViewScene} scene */
  take(scene) {
    if (scene.backdrop !== undefined) this.plane = scene.backdrop;
    [this.scene, this.stale] = [scene, true];
  }

  show() {
    const { scene } = this;
    if (!scene || !this.stale) return;
    this.stale = false;
    this.root.dataset.kind = scene.kind;
    this.root.setAttribute("aria-label", scene.title);
    setText(this.title, scene.title);
    setText(this.caption, scene.caption);
    setText(this.step, scene.step === null ? "" : `step ${stepText(scene.step)}`);
    const [picture, keys] = this.draw(scene);
    if (this.body.firstChild !== picture) this.body.replaceChildren(picture);
    if (this.keys.firstChild !== (keys ?? null)) this.keys.replaceChildren(...(keys ? [keys] : []));
  }

  /** @param {ViewScene} scene @returns {[picture: HTMLElement, keys?: HTMLElement]} */
  draw(scene) {
    switch (scene.kind) {
      case "boundary":
        if (this.plane) this.boundary.show(scene.content, this.plane);
        return [this.boundary.root, this.boundary.keys];
      case "panels":
        this.panels.show(scene.content.panels, scene.content.small ?? false);
        return [this.panels.root, this.panels.keys];
      case "matrix":
        return [matrixTable(scene.content)];
      case "layers":
        return [layersTable(scene.content.rows)];
      case "image":
        this.image.alt = scene.title;
        this.image.src = `data:image/png;base64,${scene.content.png}`;
        return [this.image];
      default:
        return [element("div", `tw-view-${scene.kind}`, scene.content.text)];
    }
  }
}

/** The first view stands beside the curves, and the others in a row below. */
export class Views {
  first = element("div", "tw-views tw-first-view");
  rest = element("div", "tw-views tw-more-views");
  /** @type {ViewCard[]} */
  cards = [];

  /** @param {string[]} palette @param {() => void} redraw */
  constructor(palette, redraw) {
    this.palette = palette;
    this.redraw = redraw;
  }

  /** @param {ViewScene[]} scenes */
  apply(scenes) {
    for (const scene of scenes) {
      if (!this.cards[scene.index]) {
        this.cards[scene.index] = new ViewCard(this.palette, this.redraw);
        (scene.index ? this.rest : this.first).append(this.cards[scene.index].root);
      }
      this.cards[scene.index].take(scene);
    }
  }

  show() {
    for (const card of this.cards) card.show();
  }
}
