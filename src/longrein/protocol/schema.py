"""The protocol's JSON Schema, made from the message structs and their docstrings."""

from __future__ import annotations

import ast
import inspect
from itertools import pairwise
from typing import Any

import msgspec

from longrein.protocol import messages as wire
from longrein.spaces import Space

_SPACE_FIELDS = ("observation_space", "action_space", "state_space")


def message_schema() -> dict[str, Any]:
    """Accepts any message. In `$defs`, `ClientMessage` and `ServerMessage` are one side's."""
    unions = {
        "ClientMessage": wire.ClientMessage,
        "ServerMessage": wire.ServerMessage,
        "Space": Space,
    }
    schemas, structs = msgspec.json.schema_components(unions.values())
    for name in structs.keys() & vars(wire).keys():
        for field, text in field_docs(getattr(wire, name)).items():
            structs[name]["properties"][field]["description"] = text
    # The struct leaves these untyped, so that a wrong space gets an error of its own.
    for field in _SPACE_FIELDS:
        structs["Hello"]["properties"][field]["anyOf"] = [_link("Space"), {"type": "null"}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"Longrein protocol, version {wire.VERSION}",
        "anyOf": [_link("ClientMessage"), _link("ServerMessage")],
        "$defs": dict(zip(unions, schemas)) | structs,
    }


def field_docs(struct: type) -> dict[str, str]:
    """The docstring under each field that has one, inherited fields included, on one line."""
    docs = {}
    for base in reversed(struct.__mro__):
        if issubclass(base, msgspec.Struct) and base is not msgspec.Struct:
            definition: Any = ast.parse(inspect.getsource(base)).body[0]
            for pair in pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                        docs[field] = " ".join(text.split())
    return docs


def _link(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}
