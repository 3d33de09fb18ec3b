// Warnings, the pace and the simulators, from running totals. Rates compare with `before`, if given.

const LEARNER_BOUND = 0.25;

function showSimulators(now, before) {
  const notes = (kind, texts) => (texts ?? []).map((text) => html("p", { class: kind }, text));
  byId("warnings").replaceChildren(...notes("error", now.errors), ...notes("warning", now.warnings));

  const seconds = now.seconds - (before?.seconds ?? 0);
  if (!(seconds > 0)) return;
  byId("simulators").hidden = false;
  const waited = Math.min(1, Math.max(0, (now.learner_wait_seconds - (before?.learner_wait_seconds ?? 0)) / seconds));
  byId("pace").replaceChildren(
    html("b", {}, waited >= LEARNER_BOUND ? "The learner sets the pace. " : "The simulators set the pace. "),
    `Collecting waited for the learner ${Math.round(100 * waited)}% of the time.`,
    html("div", { class: "meter" }, html("div", { style: `width:${100 * waited}%` })),
  );

  const earlier = new Map((before?.simulators ?? []).map((simulator) => [simulator.id, simulator]));
  const rows = now.simulators.map((simulator) => {
    const gained = (key) => simulator[key] - (earlier.get(simulator.id)?.[key] ?? 0);
    return [
      simulator.name ?? `#${simulator.id}`,
      simulator.connected ? "connected" : "gone",
      simulator.steps,
      simulator.episodes,
      gained("steps") / seconds,
      gained("requests") ? (1000 * gained("busy_seconds")) / gained("requests") : null,
      html("div", { class: "refusal" }, simulator.refusals.join("\n")),
    ];
  });
  const headings = ["Simulator", "State", "Steps", "Episodes", "Steps/s", "Answered in, ms", "Latest refusals"];
  byId("simulator-table").hidden = !rows.length;
  showTable(byId("simulator-table"), headings, rows);
}
