"""Every message of protocol version 1. docs/protocol.md tells how they are used.

Observations, masks and actions are plain nested values. Over MessagePack they may also be packed
rows, as the Python client sends them.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

VERSION = 1
PATH = "/v1"
DEFAULT_PORT = 9900
TOKEN_PATTERN = "^[!-~]+$"  # Printable ASCII with no spaces, which a header can carry.

Id = str | int
ErrorCode = Literal[
    "malformed", "refused", "unknown_episode", "unknown_session", "out_of_order", "skipped",
    "unauthorized", "finished", "server_error",
]  # fmt: skip


class _Call(msgspec.Struct, tag_field="call", forbid_unknown_fields=True, omit_defaults=True):
    pass


class StartEpisode(_Call, tag="start_episode"):
    """Open an episode. Its result has the id and the assignment."""

    episode: Id | None = None
    training_enabled: bool = True


class GetAction(_Call, tag="get_action"):
    """Ask what the observed agents should do. Its result has the action."""

    episode: Id
    observation: Any
    action_mask: Any = None
    time: float | None = None
    state: Any = None


class Choice(msgspec.Struct, array_like=True):
    """How a client's own copy of the policy chose one action."""

    logp: float
    version: int
    draw: bytes | None = None


class LogAction(_Call, tag="log_action"):
    """Report an action chosen on the simulator's side."""

    episode: Id
    observation: Any
    action: Any
    action_mask: Any = None
    time: float | None = None
    state: Any = None
    choices: list[Choice] | None = None
    """Local inference only: one for each observed agent, in order, when the policy chose."""
    memories: list[bytes | None] | None = None
    """Local inference only: each observed agent's memory after the step."""


class LogReturns(_Call, tag="log_returns"):
    """Pay rewards for the latest actions."""

    episode: Id
    reward: Any
    info: Any = None
    multiagent_done_dict: Any = None


class LogMetric(_Call, tag="log_metric"):
    """Add a value to one of the episode's metrics, or one of an agent's."""

    episode: Id
    name: str
    value: Any
    agent: Id | None = None
    reduce: str = "mean"


class Array(msgspec.Struct, forbid_unknown_fields=True):
    """An array's little-endian bytes in row-major order; base64 in JSON."""

    dtype: Literal[
        "float16", "float32", "float64", "bool",
        "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    ]  # fmt: skip
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=32)]
    data: bytes


class LogMedia(_Call, tag="log_media"):
    """Keep an image, a short video or another array, given as nested lists or as bytes."""

    episode: Id
    name: str
    array: list[Any] | Array
    agent: Id | None = None


class EndAgent(_Call, tag="end_agent"):
    """End one agent's life while the episode goes on."""

    episode: Id
    agent: Id
    observation: Any = None
    truncated: bool = False
    action_mask: Any = None
    time: float | None = None
    state: Any = None


class EndEpisode(_Call, tag="end_episode"):
    """End an episode. The reply comes once it is in the journal."""

    episode: Id
    observation: Any = None
    truncated: bool = False
    action_mask: Any = None
    time: float | None = None
    state: Any = None


class GetPolicy(_Call, tag="get_policy"):
    """Fetch the policies that play an episode, for local inference."""

    episode: Id
    versions: dict[str, int] = {}
    """What the client holds already. It gets only what differs."""


Call = (
    StartEpisode | GetAction | LogAction | LogReturns | LogMetric | LogMedia | EndAgent | EndEpisode
    | GetPolicy
)  # fmt: skip


class _Message(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True):
    pass


class Hello(_Message, tag="hello"):
    """Open a session or, after a lost connection, take one up again."""

    version: int
    session: str | None = None
    name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    """Shown wherever simulators are listed."""
    observation_space: Any = None
    action_space: Any = None
    state_space: Any = None
    policies: dict[str, Any] | None = None
    packed: bool = False
    """Whether actions should come back as packed rows."""


class Request(_Message, tag="request"):
    """Calls to run in order. A repeat of the latest `seq` gets the first reply again."""

    session: str
    seq: int
    calls: list[Call]
    cautious: bool = False
    """Skip the last call if an earlier one is refused, for a client that raises errors there."""


class Bye(_Message, tag="bye"):
    """Close a session. Episodes that are still open are abandoned."""

    session: str


class Welcome(_Message, tag="welcome"):
    """The answer to a hello. A session other than the one asked for means that it was lost."""

    version: int
    session: str
    multi_agent: bool
    policies: dict[str, Any]
    limits: dict[str, int]
    nodes: list[str] = []
    """On a cluster, the addresses of the nodes that are alive."""


class Assignment(msgspec.Struct, frozen=True):
    """What an episode is for."""

    trial: int
    seed: int
    """Seed the simulator with it to make evaluation repeatable."""
    case: Any
    """The evaluation case, or null."""
    parameters: dict[str, Any]
    """The trial's simulator parameters."""
    evaluation: bool


class PolicyCopy(msgspec.Struct, omit_defaults=True):
    version: int
    weights: dict[str, Array]
    graph: bytes | None = None
    """The ONNX model; left out when the client has it."""


class Result(msgspec.Struct, omit_defaults=True):
    """What one call returned."""

    action: Any = None
    episode: str | None = None
    assignment: Assignment | None = None
    player: str | None = None
    """Episodes with the same player are played by the same weights."""
    greedy: bool = False
    sync_steps: int | None = None
    """How many steps a local client may take before it sends them and asks for new weights."""
    address: str | None = None
    """Another server that holds this episode, and answers for it sooner."""
    policies: dict[str, PolicyCopy] | None = None


class CallError(msgspec.Struct):
    call: int
    """The call's position in the request."""
    code: ErrorCode
    message: str


class Reply(_Message, tag="reply"):
    """A result for each call: null if it returns nothing, or is named in `errors`."""

    seq: int
    results: list[Result | None]
    errors: list[CallError] = []


class Failure(_Message, tag="error"):
    """The whole message was refused, and its `seq` is not used up."""

    code: ErrorCode
    message: str


class Farewell(_Message, tag="farewell"):
    """The answer to a bye."""


ClientMessage = Hello | Request | Bye
ServerMessage = Welcome | Reply | Failure | Farewell
