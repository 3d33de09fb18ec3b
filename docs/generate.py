"""Write the settings reference and the protocol's schema from the structs that define them.

Run `python docs/generate.py` after changing a setting or a message.
"""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import inspect as types

from longrein import Config
from longrein.protocol.schema import field_docs, message_schema
from longrein.spaces import Space

DOCS = Path(__file__).parent
MARK = "<!-- docs/generate.py writes the rest of this page, from the settings structs. -->\n"
SPACES = {kind.cls for kind in types.type_info(Space).types}
WORDS = {
    types.AnyType: "any",
    types.BoolType: "boolean",
    types.StrType: "text",
    types.IntType: "integer",
    types.FloatType: "number",
}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
HUGE = 2**53  # A bound past this only keeps out what would overflow.


def pages() -> dict[Path, str]:
    settings = DOCS / "settings.md"
    head = settings.read_text("utf-8").partition(MARK)[0]
    reference = "\n".join(sections(types.type_info(Config), "", "Top level"))
    schema = msgspec.json.format(msgspec.json.encode(message_schema())).decode()
    return {settings: f"{head}{MARK}\n{reference}", DOCS / "protocol.schema.json": schema + "\n"}


def sections(struct: types.StructType, path: str, title: str, about: str = "") -> Iterator[str]:
    """A section for the struct, and then for each table inside it."""
    docs = field_docs(struct.cls)
    summary = inspect.cleandoc(struct.cls.__doc__ or "")
    summary = re.sub(r"^The `\[.+?\]` table\.\s*", "", summary)  # The heading says as much.
    rows, inner = [], []
    for field in struct.fields:
        place, meaning = f"{path}.{field.encode_name}".lstrip("."), docs.get(field.name, "")
        tables = list(tables_in(field.type, place))
        for table, table_path, heading in tables:
            inner += sections(table, table_path, heading, meaning)
        if tables:
            continue
        if not meaning and not summary:
            raise SystemExit(f"{place} needs a docstring under it")
        cells = [f"`{field.encode_name}`", describe(field.type), default_of(field), meaning]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    grid = "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows])
    parts = [f"## {title}", f"{about} {summary}".strip() if path else "", grid if rows else ""]
    yield "\n\n".join(filter(None, parts)) + "\n"
    yield from inner


def tables_in(kind: types.Type, path: str, heading: str = "`[{}]`") -> Iterator[tuple]:
    """Each struct that a field may hold, with its dotted path and its heading."""
    match kind:
        case types.StructType() if kind.cls not in SPACES:
            choice = f" with `{kind.tag_field} = {toml(kind.tag)}`" if kind.tag_field else ""
            yield kind, path, heading.format(path) + choice
        case types.UnionType():
            for option in kind.types:
                yield from tables_in(option, path, heading)
        case types.DictType():
            yield from tables_in(kind.value_type, f"{path}.NAME")
        case types.ListType():
            yield from tables_in(kind.item_type, path, "`[[{}]]`")


def describe(kind: types.Type) -> str:
    match kind:
        case types.UnionType():
            options = [describe(o) for o in kind.types if not isinstance(o, types.NoneType)]
            return " or ".join(dict.fromkeys(options))
        case types.StructType():
            return "[space](#spaces)"
        case types.LiteralType():
            return ", ".join(f"`{toml(value)}`" for value in kind.values)
        case types.TupleType():
            return "[" + ", ".join(map(describe, kind.item_types)) + "]"
        case types.CollectionType(item_type=item) | types.DictType(value_type=item):
            name = "table" if isinstance(kind, types.DictType) else "list"
            if isinstance(item, types.UnionType | types.LiteralType):
                return f"{name} of ({describe(item)})"
            return name if isinstance(item, types.AnyType) else f"{name} of {describe(item)}"
        case types.IntType() | types.FloatType():
            bounds = {sign: getattr(kind, name) for name, sign in BOUNDS.items()}
            shown = [f"{s} {n:.16g}" for s, n in bounds.items() if n is not None and abs(n) < HUGE]
            return f"{WORDS[type(kind)]} {', '.join(shown)}".strip()
    return WORDS[type(kind)]


def default_of(field: types.Field) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "unset" if value is None else f"`{toml(value)}`"


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("Infinity", "inf")


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8", newline="\n")
