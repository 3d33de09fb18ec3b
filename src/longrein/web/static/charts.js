// Grids of line charts. A chart is drawn when it comes into view, and keeps its zoom across updates.

const PALETTE = [
  "#3b82f6", "#f59e0b", "#10b981", "#ef4444", "#a855f7", "#06b6d4", "#ec4899", "#84cc16", "#b08968", "#8492a6",
];
const CHART_HEIGHT = 190;

const colour = (place) => PALETTE[place] ?? `hsl(${(place * 137.5) % 360} 62% 55%)`;
const themed = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

class Chart {
  constructor(spec) {
    this.spec = spec;
    this.holder = html("div", { class: "plot" });
    this.card = html("figure", { class: "card" }, html("figcaption", {}, spec.title), this.holder);
    this.watchers = [
      new IntersectionObserver((seen) => {
        this.visible = seen.at(-1).isIntersecting;
        this.draw();
      }, { rootMargin: "400px" }),
      new ResizeObserver(() => this.holder.clientWidth && this.plot?.setSize(this.size())),
    ];
    for (const watcher of this.watchers) watcher.observe(this.holder);
  }

  update(spec) {
    this.spec = spec;
    this.draw();
  }

  remove() {
    for (const watcher of this.watchers) watcher.disconnect();
    this.plot?.destroy();
    this.card.remove();
  }

  size() {
    return { width: this.holder.clientWidth, height: CHART_HEIGHT };
  }

  draw() {
    if (!this.visible || this.drawn === this.spec) return;
    const { series, ...rest } = (this.drawn = this.spec);
    const data = uPlot.join(series.map(({ x, y }) => [x, y]));
    const looks = series.map(({ x, y, ...look }) => look);
    const shape = JSON.stringify([rest, looks, document.documentElement.dataset.theme]);
    if (shape === this.shape) {
      const [{ min, max }, old] = [this.plot.scales.x, this.plot.data[0]];
      const zoomed = min > old[0] || max < old.at(-1);
      this.plot.setData(data, !zoomed);
      if (zoomed) this.plot.redraw();
    } else {
      this.shape = shape;
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), data, this.holder);
    }
  }

  options() {
    const { series, xLabel, stepped, log, categories } = this.spec;
    const lines = { stroke: themed("--line"), width: 1 };
    const axis = { stroke: themed("--soft"), grid: lines, ticks: { show: false }, font: "11px system-ui, sans-serif" };
    const named = (show) => (value) => (value == null ? "" : categories ? (categories[value] ?? "") : show(value));
    const whole = (_, values) => values.map((value) => (Number.isInteger(value) ? tick(value) : ""));
    const decades = (_, values) => values.map((value) => (value.toExponential(3).startsWith("1.0") ? value : null));
    const few = (plot, at) => plot.data[at].filter((value) => value != null).length <= (stepped ? 1 : 12);
    return {
      ...this.size(),
      scales: { x: { time: false }, y: { distr: log ? 3 : 1 } },
      axes: [
        { ...axis, size: 24, values: whole },
        { ...axis, size: 56, ...(log && { grid: { ...lines, filter: decades } }), values: (_, values) => values.map(named(tick)) },
      ],
      legend: { markers: { width: 0, fill: (_, at) => series[at - 1]?.paint } },
      cursor: { y: false, focus: { prox: 12 } },
      focus: { alpha: 0.3 },
      series: [
        { label: xLabel ?? "steps", value: (_, value) => (value == null ? "" : figure(value)) },
        ...series.map(({ label, paint, strong }) => ({
          label,
          stroke: paint,
          width: strong ? 2.5 : 1.3,
          spanGaps: true,
          points: { show: few, fill: paint, size: 5 },
          value: (_, value) => named(figure)(value),
          ...(stepped && { paths: uPlot.paths.stepped({ align: 1 }) }),
        })),
      ],
    };
  }
}

const grids = new Map();

// A spec is {title, series: [{label, paint, x, y, strong}], xLabel, stepped, log, categories}.
function showCharts(grid, specs) {
  const [old, charts] = [grids.get(grid) ?? new Map(), new Map()];
  for (const spec of specs) {
    let key = spec.title;
    while (charts.has(key)) key += "+";
    const chart = old.get(key) ?? new Chart(spec);
    chart.update(spec);
    charts.set(key, chart);
  }
  for (const [key, chart] of old) if (!charts.has(key)) chart.remove();
  [...charts.values()].forEach(({ card }, at) => grid.children[at] === card || grid.insertBefore(card, grid.children[at]));
  grids.set(grid, charts);
}
