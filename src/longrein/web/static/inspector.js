// One recorded episode, agent by agent.

const MAX_AGENT_CURVES = 50;

class Inspector {
  // `load(trial, serial, start)` gives an episode's details. Only a live page can load any at all.
  constructor(load, live) {
    Object.assign(this, { load, live, asked: 0 });
    byId("episode").addEventListener("change", (event) => this.open(Number(event.target.value), 0));
    byId("serial").addEventListener("change", ({ target }) => target.value && this.open(Number(target.value), 0));
  }

  list(trial) {
    if (trial.index !== this.trial?.index) this.serial = this.episode = undefined;
    this.trial = trial;
    const none = !trial.recorded.length;
    byId("episode").hidden = none;
    byId("serial").hidden = none || !this.live;
    if (none) {
      this.asked += 1;
      this.say("Nothing is recorded yet. With record = true, episodes appear here at each checkpoint.");
    } else if (this.serial === undefined) {
      this.open((trial.recorded.find(({ length }) => length) ?? trial.recorded[0]).serial, 0);
    } else {
      this.show();
    }
  }

  say(text) {
    byId("inspected").hidden = true;
    byId("inspector-note").textContent = text;
  }

  async open(serial, start) {
    const asked = (this.asked += 1);
    if (serial !== this.serial) this.agent = 0;
    this.serial = serial;
    const found = await this.load(this.trial.index, serial, start).catch((error) => error);
    if (asked !== this.asked) return;
    this.episode = found instanceof Error ? undefined : found;
    if (this.episode) this.show();
    else this.say(found.message);
  }

  show() {
    const { episode, trial } = this;
    if (!episode) return;
    const listed = trial.recorded.some(({ serial }) => serial === episode.serial) ? trial.recorded : [episode, ...trial.recorded];
    const label = ({ id, status, length, reward }) => `${id}: ${status}, ${figure(length)} steps, reward ${figure(reward)}`;
    showOptions(byId("episode"), listed.map((one) => [one.serial, label(one)]), episode.serial);
    const drawn = [episode, this.agent, document.documentElement.dataset.theme];
    if (drawn.every((part, at) => part === this.drawn?.[at]) && !byId("inspected").hidden) return;
    this.drawn = drawn;
    if (!episode.agents.length) return this.say("No agent took part in this episode.");
    byId("inspected").hidden = false;
    byId("inspector-note").replaceChildren(...this.paging());
    this.showAgents(episode.agents, episode.agents[this.agent]);
  }

  paging() {
    const { serial, start, page, rows } = this.episode;
    if (rows <= page) return [];
    const button = (label, to) =>
      html("button", { type: "button", disabled: to < 0 || to >= rows, click: () => this.open(serial, to) }, label);
    const text = `Rows ${figure(start + 1)} to ${figure(Math.min(rows, start + page))} of ${figure(rows)}.`;
    return this.live ? [text, button("Earlier", start - page), button("Later", start + page)] : [text];
  }

  showAgents(agents, agent) {
    const choose = (place) => {
      this.agent = place;
      this.show();
    };
    const lines = agents.map(({ name, policy, steps, reward }, place) => [dot(colour(place), name), policy, steps, reward]);
    showTable(byId("agent-table"), ["Agent", "Policy", "Steps", "Reward"], lines, { chosen: this.agent, choose });

    const times = ({ rows }) => rows.map(({ t }) => t);
    const earned = agents.map((one, place) => {
      let total = 0;
      const y = one.rows.map(({ reward }) => (total += reward));
      return { label: one.name, paint: colour(place), strong: one === agent, x: times(one), y };
    });
    const x = times(agent);
    const specs = [
      ["Reward so far", earned.filter(({ strong }, place) => strong || place < MAX_AGENT_CURVES)],
      [`Actions of ${agent.name}`, agent.actions.map(([label, y], place) => ({ label, paint: colour(place), x, y }))],
      [`Rewards of ${agent.name}`, [{ label: "reward", paint: colour(this.agent), x, y: agent.rows.map(({ reward }) => reward) }]],
    ].map(([title, series]) => ({ title, series: series.filter((line) => line.x.length), xLabel: "t", stepped: true }));
    showCharts(byId("episode-charts"), specs.filter(({ series }) => series.length));

    const steps = agent.rows.map(({ t, action, reward, end, obs, info }) => [t, action, reward, end, obs, info]);
    byId("step-table").replaceChildren();
    showTable(byId("step-table"), ["t", "Action", "Reward", "End", "Observation", "Info"], steps);
  }
}
