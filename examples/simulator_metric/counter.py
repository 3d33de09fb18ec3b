"""A shop opens 0 to 3 tills each minute. Tills cost money, and so does a queue."""

import random

from longrein import PolicyClient, TrainingFinished

with PolicyClient() as client:
    try:
        while True:
            episode = client.start_episode()
            queue = served = 0
            for _minute in range(60):
                tills = client.get_action(episode, [queue])
                done = min(queue, tills)
                queue, served = queue - done + random.randint(0, 3), served + done
                client.log_returns(episode, -0.5 * tills - 0.2 * queue)
                client.log_metric(episode, "queue_length", queue)
                client.log_metric(episode, "longest_queue", queue, reduce="max")
            client.log_metric(episode, "customers_served", served)
            client.end_episode(episode, [queue], truncated=True)
    except TrainingFinished:
        pass
