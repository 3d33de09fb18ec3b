// Sort result keys into charts: across trials, or across one trial's policies or agents.

const METRIC = "custom_metrics/";
const TITLES = new Map([
  ["episode_reward_mean", "Episode reward"], ["reward", "Episode reward"],
  ["episode_len_mean", "Episode length"], ["length", "Episode length"],
]);
const UNCHARTED = /^(timesteps_total|training_iteration|(policy_reward|agent_reward)_\w+\/.*|custom_metrics\/.*)$/s;

function showCurves(trials, focus, source, filter) {
  const keys = new Set(trials.flatMap((trial) => Object.keys(trial[source].y)));
  const several = trials.length > 1;
  const own = focus[source];

  const acrossTrials = (key, title = key) => ({
    title,
    series: trials
      .filter((trial) => Object.hasOwn(trial[source].y, key))
      .map((trial) => ({
        label: several ? `trial ${trial.index}` : "mean",
        paint: colour(trial.index),
        strong: trial === focus,
        x: trial[source].x,
        y: trial[source].y[key],
      })),
  });
  const namesUnder = (prefix) => Object.keys(own.y).filter((key) => key.startsWith(prefix)).map((key) => key.slice(prefix.length));
  const inFocus = (title, names, keyOf) => ({
    title: several ? `${title}, trial ${focus.index}` : title,
    series: names
      .map((name, place) => ({ label: name, paint: colour(place), x: own.x, y: own.y[keyOf(name)] }))
      .filter(({ y }) => y),
  });

  const main = [...TITLES].filter(([key]) => keys.has(key) && key.includes("_") === (source === "by_iteration"))
    .map(([key, title]) => acrossTrials(key, title));
  const more = [];
  const metrics = [...keys].filter((key) => key.startsWith(METRIC));
  if (source === "by_episode") {
    main.push(...metrics.map((key) => acrossTrials(key, key.slice(METRIC.length))));
  } else {
    const [policies, agents] = [namesUnder("policy_reward_mean/"), namesUnder("agent_reward_mean/")];
    if (policies.length > 1) main.push(inFocus("Reward by policy", policies, (name) => `policy_reward_mean/${name}`));
    if (agents.length > 1) main.push(inFocus("Reward by agent", agents, (name) => `agent_reward_mean/${name}`));
    const byAgent = new Set();
    for (const key of metrics) {
      const stem = key.replace(/_(mean|min|max)$/, "");
      if (stem !== key && !key.endsWith("_mean")) continue;
      // An agent's metric has a mean only.
      const agent = keys.has(`${stem}_min`) ? undefined : agents.find((name) => stem.endsWith(`/${name}`));
      if (agent === undefined) main.push(acrossTrials(key, stem.slice(METRIC.length)));
      else byAgent.add(stem.slice(0, -agent.length - 1));
    }
    for (const stem of byAgent) {
      main.push(inFocus(`${stem.slice(METRIC.length)} by agent`, agents, (name) => `${stem}/${name}_mean`));
    }
    for (const key of keys) {
      if (key === "evaluation/episode_reward_mean") main.push(acrossTrials(key, "Evaluation reward"));
      else if (!UNCHARTED.test(key) && !/^episode_(reward|len)_mean$/.test(key)) more.push(acrossTrials(key));
    }
  }

  const wanted = ({ title, series }) => series.length && title.toLowerCase().includes(filter.toLowerCase());
  showCharts(byId("main-charts"), main.filter(wanted));
  showCharts(byId("more-charts"), more.filter(wanted));
  byId("more").hidden = !more.some(wanted);
  if (filter) byId("more").open = true;
  const unit = source === "by_episode" ? "completed episode" : "iteration";
  byId("curves-note").textContent = !own.x.length
    ? `No ${unit} yet.`
    : (own.rows_a_point > 1 ? `Each point is the mean of ${figure(own.rows_a_point)} ${unit}s. ` : "") +
      "Drag to zoom, and double-click to zoom out.";
}
