"""The settings reference and the protocol's schema follow the structs."""

import re
import runpy
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pytest
import tomllib

import longrein
from longrein.spaces import Space

DOCS = Path(__file__).parents[2] / "docs"
generate = runpy.run_path(str(DOCS / "generate.py"))


@pytest.mark.parametrize("name", ["settings.md", "protocol.schema.json"])
def test_the_committed_page_is_current(name):
    current = (DOCS / name).read_text("utf-8") == generate["pages"]()[DOCS / name]
    assert current, f"docs/{name} is stale: run `python docs/generate.py`"


def test_the_settings_examples_load():
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / "settings.md").read_text("utf-8"), re.S)
    single, named = (longrein.load_config(tomllib.loads(example)) for example in examples)
    assert single.stop.steps == 100_000
    assert named.policies["cranes"].observation.spaces["trucks"].max_length == 20


class Engine(msgspec.Struct, tag_field="name", kw_only=True):
    power: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.5
    """How hard | it
    pulls."""


class Steam(Engine, tag="steam"):
    """Burns coal."""

    fuel: Literal["coal", "wood"]
    """What it burns."""


class Diesel(Engine, tag="diesel"):
    """The `[engine]` table."""


class Train(msgspec.Struct):
    view: Space | None = None
    """What the driver sees."""
    engines: dict[str, Steam | Diesel] = {}


def test_nested_tagged_and_inherited_tables_are_laid_out():
    header = "| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    power = "| `power` | number > 0, ≤ 1 | `0.5` | How hard \\| it pulls. |\n"
    fuel = '| `fuel` | `"coal"`, `"wood"` | required | What it burns. |\n'
    assert list(generate["sections"](msgspec.inspect.type_info(Train), "", "Top")) == [
        f"## Top\n\n{header}| `view` | [space](#spaces) | unset | What the driver sees. |\n",
        f'## `[engines.NAME]` with `name = "steam"`\n\nBurns coal.\n\n{header}{fuel}{power}',
        f'## `[engines.NAME]` with `name = "diesel"`\n\n{header}{power}',
    ]
