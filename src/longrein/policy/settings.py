"""The `[model]` table."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

Width = Annotated[int, msgspec.Meta(ge=1, le=16_384)]
Activation = Literal["tanh", "relu"]


class ModelSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The networks. Images get a CNN and sequences get attention without being asked."""

    hidden: list[Width] | None = None
    """The widths of the dense layers. Unset, the algorithm chooses: PPO takes [64, 64]."""
    activation: Activation | None = None
    """What follows each dense layer. Unset, the algorithm chooses: PPO takes "tanh"."""
    memory: Literal["none", "gru"] = "none"
    """With "gru", each agent remembers its life so far."""
    memory_size: Width = 64
    """How many numbers the memory holds."""
    module: str | None = None
    """Your own Equinox module, as "file.py:Name". It turns an observation into features."""
