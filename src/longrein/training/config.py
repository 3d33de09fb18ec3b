"""All of a run's settings. Each table's struct lives beside the code that it configures."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import field

from longrein.acting.limits import Limits
from longrein.algorithms.settings import AlgorithmSettings, PPOSettings
from longrein.ledger.ledger import MetricsSettings
from longrein.policy.settings import ModelSettings
from longrein.sources.offline import OfflineSettings
from longrein.sources.settings import EnvSettings, ServerSettings, SimulatorSettings
from longrein.spaces import Space
from longrein.training.cluster.settings import ClusterSettings
from longrein.training.evaluation.settings import EvaluationSettings
from longrein.training.population.settings import PopulationSettings

Count = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]


class SpacesSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What a single agent sees and does. Its policy is named default_policy."""

    observation: Space
    """The observation space."""
    action: Space
    """The action space."""
    state: Space | None = None
    """A global state that only the critic sees."""


class PolicySettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """One policy of a run whose agents are named."""

    agents: list[str | int] = []
    """Ids, or patterns such as "picker_*". Unset, the agent with the policy's name; or every
    agent, if this is the only policy."""
    observation: Space | None = None
    """The observation space, unless the environment or the client gives it."""
    action: Space | None = None
    """The action space, unless the environment or the client gives it."""
    state: Space | None = None
    """The global state that a centralised critic sees."""
    team_size: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    """The most agents in one request, for a centralised critic that has no global state."""
    algorithm: dict[str, Any] = {}
    """Keys that override `[algorithm]` for this policy."""
    model: dict[str, Any] = {}
    """Keys that override `[model]` for this policy."""
    init_from: str | None = None
    """A run, trial or checkpoint to take this policy's first weights from."""
    init_from_policy: str | None = None
    """Which of that run's policies, if it has several and none has this one's name."""
    frozen: bool = False
    """Play without learning."""
    script: Any = None
    """A function, as "file.py:name", that takes an observation and returns an action. It is also
    given `action_mask` and `agent` if it has parameters of those names."""


class StopSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A trial stops at the first of these that it reaches. With none, it runs until Ctrl-C."""

    steps: Count | None = None
    """Requests for actions."""
    iterations: Count | None = None
    """Rows of results."""
    episodes: Count | None = None
    """Completed episodes."""
    seconds: Seconds | None = None
    """Time spent running, added up over resumes."""
    reward: Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)] | None = None
    """The mean reward of the last 20 episodes, once there are 20."""


class CheckpointSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """When to save, besides at the start and the end."""

    every_seconds: Seconds = 30
    """Save at the end of the first iteration after this long. A young run saves more often."""
    every: Count | None = None
    """Also save every this many iterations."""


class Change(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Settings that change part-way. A population's replay.toml holds its best trial's."""

    timesteps: Annotated[int, msgspec.Meta(ge=0)]
    """Updates after this many steps use the values."""
    values: dict[str, Any]
    """New values by dotted key, such as "algorithm.lr"."""


class Config(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A run's settings. Any table may be given as a dict; all is checked when the run starts."""

    seed: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    """Seeds the networks, the sampling of actions and in-process environments."""
    record: bool | Annotated[int, msgspec.Meta(ge=0)] = False
    """Record every step of every episode (true), or of every Nth episode."""
    callbacks: list[Any] = []
    """Callbacks classes, each as "file.py:Name" or "module:Name"."""
    max_lag: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 1
    """How many batches collecting may get ahead of the learner."""
    init_from: str | None = None
    """A run, trial or checkpoint whose policies to start from."""
    parameters: dict[str, Any] = {}
    """Values for the simulator, which finds them in `assignment.parameters`."""
    schedule: list[Change] = []
    """Changes to make at given steps."""
    server: ServerSettings = field(default_factory=ServerSettings)
    simulator: SimulatorSettings | None = None
    spaces: SpacesSettings | None = None
    policies: dict[str, PolicySettings] = {}
    env: EnvSettings | None = None
    offline: OfflineSettings | None = None
    algorithm: AlgorithmSettings = field(default_factory=PPOSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    evaluation: EvaluationSettings | None = None
    population: PopulationSettings = field(default_factory=PopulationSettings)
    cluster: ClusterSettings | None = None
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    limits: Limits = field(default_factory=Limits)
    stop: StopSettings = field(default_factory=StopSettings)

    def policy(self, name: str) -> PolicySettings:
        return self.policies.get(name) or PolicySettings()
