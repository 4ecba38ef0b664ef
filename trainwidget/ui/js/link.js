const CREDIT = 40; // frames that the kernel may send before it hears from us again
const HEARTBEAT_MS = 2500;
const SILENCE_MS = 5000;
const FIRST_RETRY_MS = 1000;
// Colab delivers only what the kernel sends in answer to the page.
const MUST_POLL = Boolean(/** @type {any} */ (globalThis).google?.colab);
const TICK_MS = MUST_POLL ? 100 : 500;
// A kernel that shuts down stops its runs first, so an end may be the last that is heard of it.
const LINGER_MS = MUST_POLL ? 3000 : 15000;

/**
 * @typedef {object} Listener
 * @property {() => object} wishes what the kernel should know of this view: its zoom, pane and hands
 * @property {() => string} state
 * @property {() => boolean} ended
 * @property {boolean} [follows] folders, in which a run may begin again at any time
 * @property {(frame: Frame, bytes?: Bytes) => void} receive
 * @property {(trouble: "" | "silent" | "gone") => void} trouble
 */

/** Asks the kernel for frames while the view is visible. publisher.py is the other end. */
export class Link {
  view = Math.random().toString(36).slice(2);
  visible = false;
  gone = false;
  fresh = true;
  expected = 0;
  spent = 0;
  heard = 0;
  lastAsked = 0;
  lastLive = -Infinity;
  /** When the unanswered request was sent. @type {number | null} */
  asked = null;
  again = false;
  timer = 0;
  patience = FIRST_RETRY_MS;

  /** @param {Model} model @param {Listener} listener */
  constructor(model, listener) {
    this.model = model;
    this.listener = listener;
    for (const [event, handler] of this.handlers) model.on(event, handler);
  }

  /** @type {[string, (...args: any[]) => void][]} */
  handlers = [
    [
      "msg:custom",
      (frame, buffers) => frame.view === this.view && this.receive(frame, buffers?.[0]),
    ],
    ["comm_live_update", () => this.checkComm()],
  ];

  /** @param {boolean} visible */
  setVisible(visible) {
    if (visible === this.visible) return;
    this.visible = visible;
    clearInterval(this.timer);
    this.asked = null;
    if (visible) {
      this.timer = setInterval(() => this.tick(), TICK_MS);
      this.ask();
    } else {
      this.send({ type: "sleep" });
    }
  }

  /** Tell the kernel what this view wants. Requests do not pile up behind a busy kernel. */
  ask() {
    if (!this.visible) return;
    this.again = this.asked !== null;
    if (this.again) return;
    this.asked = this.lastAsked = performance.now();
    this.spent = 0;
    // The polling ends with the run, so a spare frame is allowed for the news that it goes on.
    const credit = !MUST_POLL ? CREDIT : this.listener.ended() ? 2 : 1;
    const terms = { fresh: this.fresh, poll: MUST_POLL, credit };
    this.send({ type: "ask", ...terms, ...this.listener.wishes() });
  }

  /** The user is at the controls, which can make an ended run go on. */
  stir() {
    if (MUST_POLL) this.lastLive = performance.now();
  }

  /** @param {object} message */
  send(message) {
    try {
      this.model.send({ ...message, view: this.view });
    } catch {
      this.gone = true;
      this.listener.trouble("gone");
    }
  }

  close() {
    clearInterval(this.timer);
    for (const [event, handler] of this.handlers) this.model.off(event, handler);
    this.send({ type: "leave" });
  }

  /** @param {Frame} frame @param {Bytes} [bytes] */
  receive(frame, bytes) {
    this.heard = performance.now();
    this.gone = false;
    this.listener.trouble("");
    if (frame.answer) [this.asked, this.patience] = [null, 3 * SILENCE_MS];
    else this.stir();
    // A frame holds only what is new, so after a lost one we must start afresh.
    if (frame.number === 0 || (!this.fresh && frame.number === this.expected)) {
      this.fresh = false;
      this.expected = frame.number + 1;
      this.listener.receive(frame, bytes);
    } else {
      this.fresh = true;
    }
    if (this.asked === null && (++this.spent >= CREDIT / 2 || this.again || this.fresh)) this.ask();
  }

  tick() {
    const now = performance.now();
    if (!this.listener.ended()) this.lastLive = now;
    if (this.asked === null) {
      const quiet = now - this.lastLive > LINGER_MS && (MUST_POLL || !this.listener.follows);
      const polling = this.listener.state() === "running" ? 0 : 400;
      const wait = quiet ? Infinity : MUST_POLL ? polling : HEARTBEAT_MS;
      if (now - this.lastAsked >= wait) this.ask();
      return;
    }
    // An ended run has nothing to tell, so a cell that keeps the kernel busy is no news.
    const silent = now - Math.max(this.asked, this.heard) > SILENCE_MS;
    if (silent && !this.gone && !this.listener.ended()) this.listener.trouble("silent");
    // A request or its answer can be lost, most of all while a page connects.
    if (now - this.asked > this.patience) {
      this.patience = Math.min(2 * this.patience, 3 * SILENCE_MS);
      this.asked = null;
      this.ask();
    }
  }

  /** The front end fires this when the kernel restarts, and again when a connection returns. */
  checkComm() {
    this.gone = true;
    this.listener.trouble("gone");
    this.asked = null;
    this.ask();
  }
}
