"""Describe, check and flatten observations and actions."""

from longrein.spaces.codec import Codec, Leaf, codec_for
from longrein.spaces.describe import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Space,
    Tuple,
    as_space,
)
from longrein.spaces.masks import MaskCodec

__all__ = [
    "Box",
    "Codec",
    "Dict",
    "Discrete",
    "Leaf",
    "MaskCodec",
    "MultiBinary",
    "MultiDiscrete",
    "Sequence",
    "Space",
    "Tuple",
    "as_space",
    "codec_for",
]
