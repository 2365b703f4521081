// Asking the server, once or again and again.

const patience = 10_000;
// An answer older than this says nothing of the present.
const shelfLife = 15_000;

// Each change of a filter or a page drops the request under way. So one timer for all of them
// runs from the first request that has had no answer, and tells each running Poll of the loss.
const running = new Set();
const silence = new Error(`no answer in ${patience / 1000} seconds`);
let watchdog;
let silent = false;

function expectAnswer() {
  watchdog ??= setTimeout(() => {
    silent = true;
    running.forEach((poll) => poll.onLoss(silence));
  }, patience);
}

function noteAnswer() {
  clearTimeout(watchdog);
  [watchdog, silent] = [undefined, false];
}

// ask returns { data, now }, where now is the server's time. What it throws has
// a status if the server answered.
export async function ask(path, parameters, signal, timeout = patience) {
  let response, body;
  try {
    response = await fetch(`api/v1/${path}?${new URLSearchParams(parameters)}`, {
      signal: AbortSignal.any([signal, AbortSignal.timeout(timeout)]),
    });
    body = await response.text();
    noteAnswer();
  } catch (error) {
    if (error.name === "TypeError") noteAnswer(); // a refusal is no silence
    throw new Error(error.name === "TimeoutError" ? `no answer in ${timeout / 1000} seconds` : "the connection failed");
  }
  if (!response.ok) {
    throw Object.assign(new Error(body.trim().slice(0, 500) || `HTTP status ${response.status}`), { status: response.status });
  }
  return { data: JSON.parse(body), now: Date.parse(response.headers.get("Date")) || Date.now() };
}

// A Poll keeps one answer current. request returns ask's path and parameters.
// Each round ends in a call of onAnswer or onLoss.
export class Poll {
  #round = null;
  #timer;
  #answered = Date.now();

  constructor({ period, request, onAnswer, onLoss }) {
    Object.assign(this, { period, request, onAnswer, onLoss });
    document.addEventListener("visibilitychange", () => {
      if (!document.hidden && this.#round) this.start();
    });
  }

  // start asks at once, and drops any answer that is still on its way.
  async start() {
    const resumed = this.#round !== null;
    this.stop();
    const round = (this.#round = new AbortController());
    running.add(this);
    expectAnswer();
    if (!resumed) this.#answered = Date.now();
    if (!resumed && silent) this.onLoss(silence);
    if (Date.now() - this.#answered > shelfLife && !document.hidden) {
      this.#answered = Infinity; // said once
      this.onLoss(new Error("the last answer is too old"));
    }
    try {
      const [path, parameters] = this.request();
      const answer = await ask(path, parameters, round.signal);
      if (round.signal.aborted) return;
      this.#answered = Date.now();
      this.onAnswer(answer);
    } catch (error) {
      if (round.signal.aborted) return;
      this.#answered = Infinity;
      this.onLoss(error);
    }
    this.#timer = setTimeout(() => this.start(), document.hidden ? 5 * this.period : this.period);
  }

  stop() {
    this.#round?.abort();
    this.#round = null;
    running.delete(this);
    clearTimeout(this.#timer);
  }
}
