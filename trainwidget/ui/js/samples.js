import { element, setText } from "./dom.js";
import { stepText } from "./format.js";

/** What was logged under one name. At its right end, the slider follows the run. */
class SampleCard {
  slider = element("input", "tw-sample-slider");
  step = element("span", "tw-view-step");
  body = element("div", "tw-sample-body");
  image = element("img");
  text = element("div", "tw-sample-text");
  /** @type {number[]} */
  steps = [];
  /** The steps under the slider, which stay as they are while it is held. @type {number[]} */
  stops = [];
  /** @type {number | null} */
  pick = null;
  held = false;

  /** @param {string} name @param {() => void} picked */
  constructor(name, picked) {
    const { slider, image } = this;
    this.root = element(
      "section",
      "tw-view tw-sample",
      element("div", "tw-card-head", element("span", "tw-title", name)),
      this.body,
      element("div", "tw-view-foot", slider, this.step),
    );
    this.root.setAttribute("aria-label", name);
    // JupyterLab's shortcuts for whatever has the focus would take these keys.
    this.root.addEventListener("keydown", (event) => {
      if (/^(Arrow\w+|Home|End|Page(Up|Down))$/.test(event.key)) event.stopPropagation();
    });
    image.alt = name;
    // Small images show their pixels, and large ones are smoothed as they shrink.
    image.onload = () => image.classList.toggle("tw-enlarged", this.scale() > 1.5);
    this.text.tabIndex = 0;
    slider.type = "range";
    slider.setAttribute("aria-label", `Step of ${name}`);
    slider.addEventListener("input", () => {
      const place = slider.valueAsNumber;
      this.pick = place < this.stops.length - 1 ? this.stops[place] : null;
      picked();
    });
    slider.addEventListener("pointerdown", () => (this.held = true));
    for (const event of ["pointerup", "pointercancel", "blur"])
      slider.addEventListener(event, () => {
        this.held = false;
        this.placeSlider();
      });
  }

  scale() {
    const { clientWidth, clientHeight, naturalWidth, naturalHeight } = this.image;
    return Math.min(clientWidth / naturalWidth, clientHeight / naturalHeight);
  }

  /** @param {SampleNews} news */
  take({ steps, shown }) {
    this.steps = steps;
    // After an undo to before the pick, the card follows the run again.
    if (this.pick !== null && this.pick >= steps[steps.length - 1]) this.pick = null;
    this.placeSlider();
    if (!shown) return;
    if (shown.png) this.image.src = `data:image/png;base64,${shown.png}`;
    else setText(this.text, shown.txt ?? "");
    const content = shown.png ? this.image : this.text;
    if (this.body.firstChild !== content) this.body.replaceChildren(content);
    setText(this.step, `step ${stepText(shown.step)}`);
    this.slider.setAttribute("aria-valuetext", `step ${shown.step}`);
  }

  placeSlider() {
    const { slider, steps, pick } = this;
    if (this.held) return;
    this.stops = steps;
    slider.max = String(steps.length - 1);
    slider.value = pick === null ? slider.max : String(steps.findIndex((step) => step >= pick));
    slider.disabled = steps.length < 2;
  }
}

/** Two cards stand beside the curves unless a view does, and the others go below. */
export class Samples {
  /** @type {Map<string, SampleCard>} */
  cards = new Map();

  /** @param {{first: HTMLElement, rest: HTMLElement}} places @param {() => void} picked */
  constructor(places, picked) {
    this.places = places;
    this.picked = picked;
  }

  picks() {
    const picked = [...this.cards].filter(([, card]) => card.pick !== null);
    return Object.fromEntries(picked.map(([name, card]) => [name, card.pick]));
  }

  /** @param {Frame} frame */
  apply({ number, samples = [] }) {
    const { first, rest } = this.places;
    const named = new Set(samples.filter(({ steps }) => steps.length).map(({ name }) => name));
    for (const [name, card] of this.cards) {
      if (named.has(name) || (number && !samples.some((news) => news.name === name))) continue;
      card.root.remove();
      this.cards.delete(name);
    }
    for (const news of samples.filter(({ name }) => named.has(name))) {
      const card = this.cards.get(news.name) ?? new SampleCard(news.name, this.picked);
      const { pick } = card;
      const fits = first.children.length < 2 && !first.querySelector(".tw-view:not(.tw-sample)");
      if (!this.cards.has(news.name)) (fits ? first : rest).append(card.root);
      this.cards.set(news.name, card);
      card.take(news);
      if (card.pick !== pick) this.picked();
    }
  }
}
