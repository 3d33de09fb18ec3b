// A population: its trials, who copied whom, and each trial's hyperparameters over time.

function showPopulation({ trials, lineage, best }, focus, choose) {
  byId("population").hidden = trials.length < 2;
  if (trials.length < 2) return;
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.values)))];
  const rows = trials.map((trial) => [
    dot(colour(trial.index), `trial ${trial.index}${trial.index === best ? " (best)" : ""}`),
    trial.state, trial.iteration, trial.steps, trial.episodes, trial.reward, trial.score,
    ...names.map((name) => trial.values[name]),
  ]);
  const headings = ["Trial", "State", "Iteration", "Steps", "Episodes", "Recent reward", "Score", ...names];
  showTable(byId("trial-table"), headings, rows, { chosen: trials.indexOf(focus), choose: (at) => choose(trials[at].index) });

  byId("family").hidden = !lineage.length;
  if (lineage.length) {
    const caption = html("span", { class: "note" }, ` A dot marks a donor, and a colour the trial that the weights began in. Bold is the ancestry of trial ${focus.index}.`);
    byId("family").replaceChildren(html("figcaption", {}, "Family tree", caption), familyTree(trials, lineage, focus));
  }
  showCharts(byId("value-charts"), lineage.length ? names.map((name) => valueChart(name, trials, lineage, focus)) : []);
}

// Each trial is a lane of stretches. A stretch begins when the trial copies a donor's stretch.
function stretchesOf(trials, lineage) {
  const latest = new Map(trials.map(({ index }) => [index, { lane: index, from: 0, founder: index }]));
  const stretches = [...latest.values()];
  for (const copy of lineage.filter(({ trial, donor }) => latest.has(trial) && latest.has(donor))) {
    const parent = latest.get(copy.donor);
    const stretch = { lane: copy.trial, from: copy.timesteps, founder: parent.founder, parent, copy };
    latest.get(copy.trial).to = copy.timesteps;
    latest.set(copy.trial, stretch);
    stretches.push(stretch);
  }
  for (const { index, steps } of trials) latest.get(index).to = Math.max(steps, latest.get(index).from);
  return [stretches, latest];
}

function familyTree(trials, lineage, focus) {
  const [stretches, latest] = stretchesOf(trials, lineage);
  const [width, left, lane] = [Math.max(500, byId("family").clientWidth - 30), 64, 24];
  const end = Math.max(1, ...[...latest.values()].map(({ to }) => to));
  const places = new Map(trials.map(({ index }, place) => [index, place]));
  const x = (steps) => left + (steps / end) * (width - left - 30);
  const y = (index) => (places.get(index) + 0.6) * lane;
  const height = (trials.length + 1) * lane;

  const draw = ({ lane: own, from, founder, parent, copy }, to, bold) => {
    const bend = Math.min(48, x(to) - x(from));
    const start = parent
      ? `M${x(from)},${y(parent.lane)} C${x(from) + bend},${y(parent.lane)} ${x(from)},${y(own)} ${x(from) + bend},${y(own)}`
      : `M${x(from)},${y(own)}`;
    const look = { fill: "none", stroke: colour(founder), "stroke-width": bold ? 5 : 1.8, "stroke-linecap": "round" };
    return svg("path", { d: `${start} H${x(to)}`, ...look, class: bold && "ancestry" }, svg("title", {}, copy ? story(copy) : `trial ${own}`));
  };
  const ancestry = [];
  for (let stretch = latest.get(focus.index), to = stretch.to; stretch; to = stretch.from, stretch = stretch.parent) {
    ancestry.push(draw(stretch, to, true));
  }
  return svg(
    "svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Which trial copied which" },
    trials.map(({ index }) => svg("text", { x: 0, y: y(index) + 4 }, `trial ${index}`)),
    [0, 0.25, 0.5, 0.75, 1].map((part) =>
      svg("text", { x: x(part * end), y: height - 3, "text-anchor": "middle" }, tick(Math.round(part * end)))),
    stretches.map((stretch) => draw(stretch, stretch.to, false)),
    ancestry,
    stretches.filter(({ copy }) => copy).map(({ from, parent, founder, copy }) =>
      svg("circle", { cx: x(from), cy: y(parent.lane), r: 4.5, fill: colour(founder) }, svg("title", {}, story(copy)))),
  );
}

function story(copy) {
  const changes = Object.entries(copy.new).map(([name, value]) => `\n${name}: ${figure(copy.old[name])} → ${figure(value)}`);
  return `trial ${copy.trial} copied trial ${copy.donor} at step ${figure(copy.timesteps)}${changes.join("")}`;
}

function valueChart(name, trials, lineage, focus) {
  const series = trials.map((trial) => {
    const copies = lineage.filter((copy) => copy.trial === trial.index);
    const points = new Map([[0, (copies[0]?.old ?? trial.values)[name]], ...copies.map((copy) => [copy.timesteps, copy.new[name]])]);
    const [x, y] = [[...points.keys()], [...points.values()]];
    if (trial.steps > x.at(-1)) {
      x.push(trial.steps);
      y.push(y.at(-1));
    }
    return { label: `trial ${trial.index}`, paint: colour(trial.index), strong: trial === focus, x, y };
  });
  const values = series.flatMap(({ y }) => y);
  if (values.every((value) => typeof value === "number")) {
    const least = Math.min(...values);
    return { title: name, series, stepped: true, log: least > 0 && Math.max(...values) > 30 * least };
  }
  const categories = [...new Set(values.map(figure))].sort();
  for (const line of series) line.y = line.y.map((value) => categories.indexOf(figure(value)));
  return { title: name, series, stepped: true, categories };
}
