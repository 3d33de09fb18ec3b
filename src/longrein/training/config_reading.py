"""Turn a TOML file, a dict or a Config into checked settings, and settings back into TOML."""

from __future__ import annotations

import ast
import contextlib
import datetime
import difflib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomllib
from msgspec import inspect as types

from longrein.algorithms.settings import AlgorithmSettings
from longrein.errors import SettingsError
from longrein.loading import anchored, reference_to
from longrein.policy.settings import ModelSettings
from longrein.sources.settings import NOT_STORED
from longrein.spaces import as_space
from longrein.training.config import Config
from longrein.training.population.scheduler import Range

Table = dict[str, Any]
CODE_KEYS = {"callbacks", "id", "module", "function", "script", "setup", "reset", "collect"}
_PATH_KEYS = {"init_from", "path", "prefill", "cwd", "certificate", "private_key"}
_WHOLE_KEYS = ("population.search.", "parameters.")  # What follows these is one key, dots and all.
_WORDS = {"": None, "none": None, "null": None, "true": True, "false": False}
_LITERAL = "<python: "
_MOST_FILE_BYTES = 2**24
_type_info = functools.cache(types.type_info)


def load_config(source: Any = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Settings from a TOML file's path, a dict or a Config, with values set by dotted key."""
    if isinstance(source, str | os.PathLike):
        table, folder = as_table(_read_toml(Path(source))), Path(source).resolve().parent
    elif source is None or isinstance(source, Config | Mapping):
        table, folder = as_table(source or {}), Path.cwd()
    else:
        raise SettingsError(f"expected a Config, a dict or a path, got {type(source).__name__}")
    _tidy(table, _type_info(Config), "", folder)
    for key, value in (overrides or {}).items():
        _put(table, key, _as_given(value) if "kwargs" in key.split(".") else as_table(value))
    config: Config = _convert(table, Config, "")
    return config


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    return load_config(config, values) if values else config


def algorithm_for(config: Config, policy: str) -> AlgorithmSettings:
    table, own = as_table(config.algorithm), config.policy(policy).algorithm
    if not own:
        return config.algorithm
    _put(wrapped := {"algorithm": table}, "algorithm.name", own.get("name", table["name"]))
    where = f"policies.{policy}.algorithm"
    settings: AlgorithmSettings = _convert(wrapped["algorithm"] | own, AlgorithmSettings, where)
    return settings


def model_for(config: Config, policy: str) -> ModelSettings:
    own = config.policy(policy).model
    model: ModelSettings = _convert(
        as_table(config.model) | own, ModelSettings, f"policies.{policy}.model"
    )
    return model


def as_table(value: Any) -> Any:
    """A deep copy made of dicts and lists. Code given as Python objects stays as it is."""
    if isinstance(value, msgspec.Struct):
        options = value.__struct_config__
        fields = {
            key: item for key, item in msgspec.structs.asdict(value).items() if item is not None
        }
        return as_table({options.tag_field: options.tag, **fields} if options.tag_field else fields)
    if type(value).__module__.startswith(("gymnasium.spaces", "gym.spaces")):
        return as_table(as_space(value))
    if isinstance(value, Mapping):
        return {k: _as_given(v) if k == "kwargs" else as_table(v) for k, v in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_table(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_stored(config: Config) -> Table:
    """Plain data for config.toml and params.json: code is named, and the token is left out."""
    table: Table = as_table(config)
    table["server"].pop("token", None)
    stored: Table = _stored(table)
    return stored


def _as_given(argument: Any) -> Any:
    """An environment gets its arguments unconverted: to it, a tuple may not be a list."""
    if type(argument) is dict:
        return {key: _as_given(item) for key, item in argument.items()}
    if isinstance(argument, str) and argument.startswith(_LITERAL):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return ast.literal_eval(argument[len(_LITERAL) : -1])
    return argument


def _stored_argument(argument: Any) -> Any:
    """As it is if TOML can hold it, else as a Python literal if it is one."""
    if type(argument) is dict and all(type(key) is str for key in argument):
        return {key: _stored_argument(item) for key, item in argument.items()}
    if isinstance(argument, datetime.date | datetime.time):
        return argument
    if isinstance(argument, np.generic | os.PathLike):
        return as_table(argument)
    plain, literal = _stored(argument), f"{_LITERAL}{argument!r}>"
    forms = (form for form in (plain, literal) if repr(_as_given(form)) == repr(argument))
    return next(forms, f"{NOT_STORED}{type(argument).__name__}>")


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML, or else plain text."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise SettingsError(f"--set expects key=value, such as algorithm.lr=1e-3, got {text!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key.strip(), _WORDS.get(value.strip().lower(), value)


def _stored(value: Any, code: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            str(k): _stored_argument(v) if k == "kwargs" else _stored(v, k in CODE_KEYS)
            for k, v in value.items()
            if v is not None
        }
    if isinstance(value, list | np.ndarray):
        return [
            _stored(item, code) for item in (value if isinstance(value, list) else value.tolist())
        ]
    if isinstance(value, str | int | float):
        return value
    return (
        reference_to(value) if callable(value) or code else f"{NOT_STORED}{type(value).__name__}>"
    )


def _read_toml(path: Path) -> Table:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise SettingsError(f"{path} is too large for a settings file")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        escapes = "\\" in str(error) or "hex value" in str(error) or "scaped" in str(error)
        hint = "; write a Windows path in 'single quotes'" if escapes else ""
        if at := re.search(r"at line (\d+)", str(error)):
            # Escaped, so that a pasted curly quote or no-break space shows.
            hint += "; the line is " + ascii(text.split("\n")[int(at[1]) - 1][:100])
        raise SettingsError(f"{path} is not valid TOML: {error}{hint}") from None


def _put(table: Table, dotted: str, value: Any) -> None:
    prefix = next((start for start in _WHOLE_KEYS if dotted.startswith(start)), None)
    *parents, key = dotted.split(".", prefix.count(".") if prefix else -1)
    for depth, parent in enumerate(parents):
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise SettingsError(
                f"cannot set {dotted}: {'.'.join(parents[: depth + 1])} is no table"
            )
    if parents[-1:] == ["algorithm"] and key == "name" and table.get("name", value) != value:
        _keep_what_was_chosen(table, value)
    if value is None:
        table.pop(key, None)
    else:
        table[key.strip('"')] = value


def _keep_what_was_chosen(algorithm: Table, new_name: Any) -> None:
    """Another algorithm keeps its own defaults, and takes only the shared keys that were set."""
    kinds = {kind.tag: kind.cls for kind in _structs(_type_info(AlgorithmSettings))}
    if isinstance(new_name, str) and new_name in kinds and algorithm["name"] in kinds:
        defaults, fields = as_table(kinds[algorithm["name"]]()), kinds[new_name].__struct_fields__
        for key in [key for key in algorithm if key in kinds[defaults["name"]].__struct_fields__]:
            if key not in fields or algorithm[key] == defaults.get(key):
                del algorithm[key]


def _convert(table: Any, kind: Any, where: str) -> Any:
    _tidy(table, _type_info(kind), where, Path.cwd())
    try:
        # Not strict, so that 1e5 is a whole number.
        return msgspec.convert(table, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        cause = re.sub(r"`object( \| null)?`", "a table", cause).replace(" | null", "")
        place = (where + path.rstrip("`")).strip(".") or "settings"
        raise SettingsError(f"{place}: {cause[:1].lower()}{cause[1:]}") from None
    except UnicodeEncodeError as error:
        raise SettingsError(f"settings: {error.object!a} is not valid Unicode") from None


def _tidy(value: Any, kind: types.Type, where: str, folder: Path, depth: int = 0) -> None:
    """Refuse unknown keys, and make paths absolute, in place."""
    if depth > 64:
        raise SettingsError(f"{where[:60]}…: the settings are nested too deeply")
    if isinstance(value, dict) and (struct := _struct_for(value, kind, where)):
        fields = {field.name: field.type for field in struct.fields}
        for key in [key for key in value if key != struct.tag_field]:
            place = f"{where}.{key}".lstrip(".")
            if key not in fields:
                raise _unknown(str(key), place, list(fields))
            _check_choice(value[key], fields[key], place)
            value[key] = _anchor(key, value[key], folder)
            _tidy(value[key], fields[key], place, folder, depth + 1)
            if key in ("model", "algorithm") and isinstance(value[key], dict):
                value[key] = {k: _anchor(k, item, folder) for k, item in value[key].items()}
    elif isinstance(value, dict) and isinstance(kind, types.DictType):
        if where == "population.search":
            _flatten_search(value)
        for key, item in value.items():
            _tidy(item, kind.value_type, f"{where}.{key}", folder, depth + 1)
            if where in ("policies", "population.search"):  # msgspec's errors don't name keys.
                _convert(item, _structs(kind.value_type)[0].cls, f"{where}.{key}")
    elif isinstance(value, list) and isinstance(kind, types.ListType):
        for index, item in enumerate(value):
            _tidy(item, kind.item_type, f"{where}[{index}]", folder, depth + 1)


def _check_choice(value: Any, kind: types.Type, place: str) -> None:
    """msgspec's own error does not list the choices."""
    options = kind.types if isinstance(kind, types.UnionType) else (kind,)
    match [option for option in options if not isinstance(option, types.NoneType)]:
        case [types.LiteralType(values=choices)] if value is not None and value not in choices:
            raise SettingsError(f"{place}: expected one of {list(choices)}, got {value!r}")


def _structs(kind: types.Type) -> list[types.StructType]:
    options = kind.types if isinstance(kind, types.UnionType) else (kind,)
    return [option for option in options if isinstance(option, types.StructType)]


def _struct_for(table: Table, kind: types.Type, where: str) -> types.StructType | None:
    structs = _structs(kind)
    if not structs or not structs[0].tag_field:
        return next(iter(structs), None)
    field, tags = structs[0].tag_field, [struct.tag for struct in structs]
    if field == "name":
        table.setdefault(field, tags[0])
    if table.get(field) not in tags:
        got = repr(table[field]) if field in table else "nothing"
        raise SettingsError(f"{where}.{field}: expected one of {tags}, got {got}")
    return structs[tags.index(table[field])]


def _anchor(key: Any, value: Any, folder: Path) -> Any:
    if key == "callbacks" and not isinstance(value, list):
        value = [value]
    if key in CODE_KEYS:
        many = isinstance(value, list)
        return [anchored(item, folder) for item in value] if many else anchored(value, folder)
    if key in _PATH_KEYS and isinstance(value, str):
        return os.path.abspath(folder / os.path.expanduser(value))
    if key == "files" and isinstance(value, list):
        return [_anchor("path", item, folder) for item in value]
    if key == "simulator" and isinstance(value, dict):
        value.setdefault("cwd", ".")
    return value


def _flatten_search(search: Table) -> None:
    """Without quotes, TOML reads the key algorithm.lr as a table inside a table."""
    for key, item in list(search.items()):
        nested = isinstance(item, dict) and all(isinstance(part, dict) for part in item.values())
        if nested and item and not item.keys() & set(Range.__struct_fields__):
            del search[key]
            search.update({f"{key}.{inner}": part for inner, part in item.items()})
            return _flatten_search(search)
    return None


def _unknown(key: str, place: str, siblings: list[str]) -> SettingsError:
    elsewhere = [path for path in _all_paths() if path.rpartition(".")[2] == key]
    near = [name for name in siblings if key.endswith(f"_{name}")]  # As in train_batch_size.
    near += difflib.get_close_matches(key, siblings, 1)
    if guess := [place.removesuffix(key) + name for name in near] or elsewhere:
        return SettingsError(f"unknown setting {place}; did you mean {guess[0]}?")
    return SettingsError(f"unknown setting {place}; the keys there are {', '.join(siblings)}")


def _all_paths() -> Iterator[str]:
    for table in _structs(_type_info(Config))[0].fields:
        yield table.name
        for struct in _structs(table.type):
            yield from (f"{table.name}.{field.name}" for field in struct.fields)
