// A simulator in JavaScript (Node 20, no packages) that learns to send each job to the machine
// with the shorter wait. Start `longrein train`, then `node dispatcher.mjs`.

const ADDRESS = process.env.LONGREIN_ADDRESS || "http://127.0.0.1:9900";
const TOKEN = process.env.LONGREIN_TOKEN || "";
const PATIENCE_MS = 60_000;

class Refusal extends Error {
  constructor({ code, message }) {
    super(`${code}: ${message}`);
    this.code = code;
  }
}

// The server answers a repeated request with its first reply, so sending again is always safe.
async function post(message) {
  const headers = TOKEN ? { Authorization: `Bearer ${TOKEN.trim()}` } : {};
  const request = { method: "POST", headers, body: JSON.stringify(message) };
  const url = new URL("/v1", ADDRESS);
  let answer, deadline;
  for (let pause = 20; !answer; pause = Math.min(2 * pause, 1000)) {
    try {
      answer = await (await fetch(url, request)).json();
    } catch (error) {
      deadline ??= Date.now() + PATIENCE_MS;
      if (Date.now() > deadline) throw new Error(`no answer from ${ADDRESS}`, { cause: error });
      await new Promise((resume) => setTimeout(resume, pause));
    }
  }
  const refusal = answer.type === "error" ? answer : answer.errors?.[0];
  if (refusal) throw new Refusal(refusal);
  return answer;
}

class Session {
  #seq = 0;
  #waiting = [];

  static async open(spaces) {
    const session = new Session();
    session.id = (await post({ type: "hello", version: 1, name: "node", ...spaces })).session;
    return session;
  }

  // A call that returns nothing can wait for the next request, so a step is one round trip.
  tell(call) {
    this.#waiting.push(call);
  }

  async ask(call) {
    const calls = [...this.#waiting.splice(0), call];
    const reply = await post({ type: "request", session: this.id, seq: ++this.#seq, calls });
    return reply.results.at(-1);
  }
}

const SPACES = {
  observation_space: { type: "box", shape: [2] },
  action_space: { type: "discrete", n: 2 },
};

async function workAShift(session) {
  const { episode } = await session.ask({ call: "start_episode" });
  for (let job = 0; job < 10; job++) {
    const waits = [10 * Math.random(), 10 * Math.random()];
    const { action } = await session.ask({ call: "get_action", episode, observation: waits });
    const shorter = waits[action] <= waits[1 - action];
    session.tell({ call: "log_returns", episode, reward: waits[1 - action] - waits[action] });
    session.tell({ call: "log_metric", episode, name: "chose_shorter", value: Number(shorter) });
  }
  await session.ask({ call: "end_episode", episode });
}

for (;;) {
  try {
    const session = await Session.open(SPACES);
    for (;;) await workAShift(session);
  } catch (error) {
    if (error.code === "finished") break;
    if (error.code !== "unknown_session") throw error;
    console.log("The server lost this session, so a new one begins.");
  }
}
console.log("Training has finished.");
