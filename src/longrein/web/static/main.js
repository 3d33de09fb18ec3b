// Get the data, from inside the file or from the trainer, and keep the page up to date.

const POLL_MILLISECONDS = 2000;
const RATE_SAMPLES = 5;

const embedded = JSON.parse(byId("embedded").textContent);
const view = { results: null, trial: null, source: null, statistic: null };

async function ask(path, headers) {
  const response = await fetch(path, { headers });
  if (response.status === 304) return {};
  const body = await response.json();
  if (!response.ok) throw new Error(body.error ?? body.message);
  return { body, tag: response.headers.get("ETag") };
}

const inspector = new Inspector(
  async (trial, serial, start) =>
    embedded ? embedded.episodes[`${trial}/${serial}`] : (await ask(`page/episode/${trial}/${serial}?start=${start}`)).body,
  !embedded,
);

function change(changes) {
  const { results, trial, source, statistic } = Object.assign(view, changes);
  if (!results) return;
  document.title = `${results.name} · Longrein`;
  byId("name").textContent = results.name;
  const { trials } = results;
  const focus = trials.find(({ index }) => index === (trial ?? results.best)) ?? trials[0];
  if (!focus) return;
  byId("trial-choice").hidden = trials.length < 2;
  showOptions(byId("trial"), trials.map(({ index }) => [index, String(index)]), focus.index);
  showTotals(trials, focus);
  byId("source").value = source ?? (focus.iteration < 3 ? "by_episode" : "by_iteration");
  showCurves(trials, focus, byId("source").value, byId("filter").value);
  showPopulation(results, focus, (index) => change({ trial: index }));
  showEvaluation(focus.evaluation, statistic);
  inspector.list(focus);
}

function showTotals(trials, focus) {
  const which = trials.length > 1 ? `, trial ${focus.index}` : "";
  const totals = [
    ["Steps", sum(trials.map(({ steps }) => steps))],
    ["Episodes", sum(trials.map(({ episodes }) => episodes))],
    [`Iteration${which}`, focus.iteration],
    [`Recent reward${which}`, focus.reward],
  ];
  const card = ([label, value]) => html("div", { class: "card" }, html("span", { class: "note" }, label), html("b", {}, figure(value)));
  byId("totals").replaceChildren(...totals.map(card));
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").textContent = dark ? "Light theme" : "Dark theme";
  change({});
}

function showConnection(text, live) {
  byId("connection").textContent = text;
  byId("connection").classList.toggle("live", live);
}

async function follow() {
  // The server has put the token in a cookie, so it need not stay in the address bar.
  history.replaceState(null, "", location.pathname);
  let [samples, known] = [[], ""];
  for (;;) {
    if (!document.hidden || !view.results) {
      try {
        const { body: live } = await ask("page/live");
        samples = samples.filter(({ seconds }) => seconds < live.seconds).slice(-RATE_SAMPLES);
        showSimulators(live, samples[0]);
        samples.push(live);
        const { body: results, tag } = await ask("page/results", { "If-None-Match": known });
        if (results) change({ results });
        known = tag ?? known;
        showConnection("live", true);
      } catch (error) {
        showConnection(error.name === "TypeError" ? "the trainer does not answer" : error.message, false);
      }
    }
    await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", ({ matches }) => setTheme(matches));
byId("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
byId("trial").addEventListener("change", ({ target }) => change({ trial: Number(target.value) }));
byId("source").addEventListener("change", ({ target }) => change({ source: target.value }));
byId("statistic").addEventListener("change", ({ target }) => change({ statistic: target.value }));
byId("filter").addEventListener("input", () => change({}));
setTheme(prefersDark.matches);
if (embedded) {
  showConnection("report", false);
  if (embedded.live) showSimulators(embedded.live);
  change({ results: embedded.results });
} else {
  follow();
}
