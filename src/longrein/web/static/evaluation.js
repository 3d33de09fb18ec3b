// A trial's latest evaluation: one statistic for each case, with its interval, and the pictures.

const INTERVAL_WIDTH = 180;

function showEvaluation(evaluation, wanted) {
  byId("evaluation").hidden = !evaluation;
  if (!evaluation) return;
  const { name, summary, pictures } = evaluation;
  byId("evaluation-name").textContent = name;
  const statistics = [...new Set(summary.map(({ statistic }) => statistic))];
  const chosen = statistics.includes(wanted) ? wanted : statistics[0];
  showOptions(byId("statistic"), statistics.map((statistic) => [statistic, statistic]), chosen);

  const rows = summary.filter(({ statistic }) => statistic === chosen);
  const least = Math.min(...rows.map((row) => row.ci95_low ?? row.mean));
  const most = Math.max(...rows.map((row) => row.ci95_high ?? row.mean));
  const x = (value) => 6 + (INTERVAL_WIDTH - 12) * (most > least ? (value - least) / (most - least) : 0.5);
  const bar = ({ mean, ci95_low: low, ci95_high: high }) =>
    svg(
      "svg", { width: INTERVAL_WIDTH, height: 12, class: "interval" },
      svg("line", { x1: x(low ?? mean), x2: x(high ?? mean), y1: 6, y2: 6, "stroke-width": 2 }),
      svg("circle", { cx: x(mean), cy: 6, r: 3.5 }),
    );
  const lines = rows.map((row) => [
    row.case ?? html("b", {}, "all episodes"), row.count, row.mean, row.std, row.min, row.max,
    row.ci95_low == null ? null : `${figure(row.ci95_low)} to ${figure(row.ci95_high)}`, bar(row),
  ]);
  showTable(byId("cases"), ["Case", "Episodes", "Mean", "Deviation", "Least", "Most", "95% interval", ""], lines);

  // Replacing a video would start it again.
  const shown = byId("pictures").querySelectorAll("img");
  const same = shown.length === pictures.length && pictures.every(({ source }, at) => source === shown[at].src);
  if (same && byId("pictures").dataset.name === name) return;
  byId("pictures").dataset.name = name;
  byId("pictures").replaceChildren(
    ...pictures.map((picture) => {
      const where = picture.case == null ? `episode ${picture.episode}` : `case ${picture.case}, episode ${picture.episode}`;
      return html("figure", {}, html("img", { src: picture.source, alt: picture.name }), html("div", { class: "note" }, `${picture.name}: ${where}`));
    }),
  );
}
