"""Put the page together as one piece of HTML, with its scripts and styles inside."""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

from longrein.reporting.journal import as_builtin

_SCRIPTS = ("dom", "charts", "curves", "simulators", "family", "evaluation", "inspector", "main")


def as_json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=as_builtin)


def page(embedded: dict[str, Any] | None) -> bytes:
    """With nothing embedded, the page asks its server for the data."""
    own = "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    library = f"/*\n{_static('uplot/LICENSE')}*/\n{_static('uplot/uPlot.iife.min.js')}"
    script = f'{library}\n(() => {{\n"use strict";\n{own}}})();'
    html = Template(_static("page.html")).substitute(
        style=_static("uplot/uPlot.min.css") + _static("page.css"),
        script=script,
        # The page's policy lets this script run, and no other.
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=as_json(embedded).decode().replace("<", "\\u003c"),
    )
    return html.encode()


def _static(name: str) -> str:
    return files("longrein.web").joinpath(f"static/{name}").read_text("utf-8")
