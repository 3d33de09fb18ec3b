"""Four traffic lights on a SUMO grid. Every few seconds, each keeps its green or switches."""

import random
import subprocess
import tempfile
from pathlib import Path

import sumo
import traci
from traci.constants import (
    LAST_STEP_MEAN_SPEED,
    LAST_STEP_VEHICLE_HALTING_NUMBER,
    LAST_STEP_VEHICLE_NUMBER,
)

from longrein import PolicyClient, TrainingFinished

PROGRAMS = Path(sumo.SUMO_HOME, "bin")
LIGHTS = ["A0", "A1", "B0", "B1"]
STREETS = [["left0", "A0", "B0", "right0"], ["left1", "A1", "B1", "right1"]]
STREETS += [["bottom0", "A0", "A1", "top0"], ["bottom1", "B0", "B1", "top1"]]
SPEED_LIMIT = 13.89
TICK, YELLOW, LEAST_GREEN, MOST_GREEN, RUSH = 4, 3, 5, 50, 600  # Seconds.
KEEP, SWITCH = 0, 1
SENSED = [LAST_STEP_VEHICLE_NUMBER, LAST_STEP_VEHICLE_HALTING_NUMBER, LAST_STEP_MEAN_SPEED]
CONTROLLERS = {  # The last two are SUMO's own.
    "learned": "--tls.green.time 9999",
    "fixed": "--tls.green.time 22",
    "actuated": "--tls.default-type actuated",
}
POLICIES = {
    "lights": {
        "observation": {"type": "box", "shape": [4 * len(SENSED) + 1]},
        "action": {"type": "discrete", "n": 2},
    }
}


def write_roads(folder, controller):
    path = folder / f"{controller}.net.xml"
    if not path.exists():
        options = "--grid --grid.number 2 --grid.length 120 --grid.attach-length 120"
        options += f" --no-turnarounds --tls.set {','.join(LIGHTS)} --tls.yellow.time {YELLOW}"
        options += f" --tls.min-dur {LEAST_GREEN} --tls.max-dur {MOST_GREEN}"
        options += f" {CONTROLLERS[controller]}"
        subprocess.run([PROGRAMS / "netgenerate", *options.split(), "-o", path], check=True)
    return str(path)


def write_traffic(folder, rng):
    """Cars cross the grid from its eight ends, each end at its own rate."""
    flows = [
        f'<flow id="{way[0]}" from="{way[0]}{way[1]}" to="{way[2]}{way[3]}" end="{RUSH}" '
        f'period="exp({rng.uniform(100, 600) / 3600})" departSpeed="max"/>'
        for street in STREETS
        for way in (street, street[::-1])
    ]
    path = folder / "traffic.rou.xml"
    path.write_text(f"<routes>{''.join(flows)}</routes>")
    return str(path)


class Light:
    """Its program has four phases: green north-south, yellow, green east-west, yellow."""

    def __init__(self, name):
        self.name, self.phase, self.green_since = name, 0, 0.0
        north, east, south, west = dict.fromkeys(traci.trafficlight.getControlledLanes(name))
        self.lanes = {0: [north, south, east, west], 2: [east, west, north, south]}
        for lane in self.lanes[0]:
            traci.lane.subscribe(lane, SENSED)

    def readings(self):
        """For each lane, those with green first."""
        lanes = map(traci.lane.getSubscriptionResults, self.lanes[self.phase])
        return [[lane[variable] for variable in SENSED] for lane in lanes]

    def observation(self, now):
        return [value for lane in self.readings() for value in lane] + [now - self.green_since]

    def seconds_lost(self):
        return TICK * sum(cars * (1 - speed / SPEED_LIMIT) for cars, _, speed in self.readings())

    def switch(self, now):
        self.phase, self.green_since = 2 - self.phase, now + YELLOW


def run_a_rush_hour(client, folder):
    episode = client.start_episode()
    assignment = client.assignment(episode)
    controller = assignment.parameters["controller"]
    options = ["-n", write_roads(folder, controller), "--seed", str(assignment.seed)]
    options += ["-r", write_traffic(folder, random.Random(assignment.seed))]
    options += ["--device.tripinfo.probability", "1", "--time-to-teleport", "-1", "--no-step-log"]
    options += ["--xml-validation", "never"]
    if traci.isLoaded():
        traci.load(options)
    else:
        traci.start([str(PROGRAMS / "sumo"), *options])

    lights, now = {name: Light(name) for name in LIGHTS}, 0.0
    while now < RUSH or traci.simulation.getMinExpectedNumber():  # Until the last car has left.
        now += TICK
        traci.simulationStep(now)
        client.log_returns(episode, {name: -lights[name].seconds_lost() for name in lights})
        free = [light for light in lights.values() if now - light.green_since >= LEAST_GREEN]
        seen = {light.name: light.observation(now) for light in free}
        if controller == "learned":
            masks = {light.name: [now - light.green_since < MOST_GREEN, True] for light in free}
            actions = client.get_action(episode, seen, masks, time=now)
            for light in free:
                if actions[light.name] == SWITCH:
                    traci.trafficlight.setPhase(light.name, light.phase + 1)
        else:
            phase = traci.trafficlight.getPhase
            actions = {x.name: KEEP if phase(x.name) == x.phase else SWITCH for x in free}
            client.log_action(episode, seen, actions, time=now)
        for light in free:
            if actions[light.name] == SWITCH:
                light.switch(now)

    def trips(statistic):
        return float(traci.simulation.getParameter("", f"device.tripinfo.{statistic}"))

    client.log_metric(episode, "delay_per_car", trips("timeLoss") + trips("departDelay"))
    client.log_metric(episode, "standing_per_car", trips("waitingTime"))
    client.log_metric(episode, "cars", trips("count"))
    client.end_episode(episode, time=now)


with tempfile.TemporaryDirectory() as scratch, PolicyClient(policies=POLICIES) as client:
    try:
        while True:
            run_a_rush_hour(client, Path(scratch))
    except TrainingFinished:
        pass
    finally:
        if traci.isLoaded():
            traci.close()
