import numpy as np

import longrein


class HeatMaps(longrein.Callbacks):
    """For each evaluated guard, a picture with a row for each step and a column for each alarm."""

    def on_episode_step(self, episode, trial):
        if episode.evaluation:
            for agent in episode.agents:
                weights = episode.last_outputs_for(agent)["attention"]  # [heads, alarms]
                episode.user_data.setdefault(agent, []).append(weights.mean(0))

    def on_episode_end(self, episode, trial):
        for agent, rows in episode.user_data.items():
            enlarged = np.kron(rows, np.ones((16, 16)))
            episode.log_media("attention", (255 * enlarged).astype(np.uint8), agent)
