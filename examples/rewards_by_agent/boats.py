"""Three boats each pick one of three fishing grounds a day, and share what they find there."""

import random

from longrein import PolicyClient, TrainingFinished

NETS = {"boat_small": 1.0, "boat_medium": 2.0, "boat_large": 3.0}

with PolicyClient() as client:
    try:
        while True:
            episode = client.start_episode()
            for _day in range(20):
                stocks = [random.random() for _ in range(3)]
                grounds = client.get_action(episode, dict.fromkeys(NETS, stocks))
                crowd = list(grounds.values())
                catch = {b: NETS[b] * stocks[g] / crowd.count(g) for b, g in grounds.items()}
                client.log_returns(episode, catch)
            client.end_episode(episode, dict.fromkeys(NETS, stocks), truncated=True)
    except TrainingFinished:
        pass
