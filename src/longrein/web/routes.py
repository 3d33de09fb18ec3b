"""The live page, on the trainer's port."""

from __future__ import annotations

import asyncio
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from longrein.errors import LongreinError
from longrein.web.page import as_json, page

DUTY = 0.02
"""The most of one core's time that goes into reading the run's files for open pages."""
LISTED_EPISODES = 100
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def add_routes(app: web.Application, run: Path, live: Callable[[], dict[str, Any]]) -> None:
    """Serve the page at `/`. `live` is called on the serving loop, for what the files lack."""
    routes = _Routes(run, live)
    app.router.add_get("/", routes.shell)
    app.router.add_get("/page/live", routes.live)
    app.router.add_get("/page/results", routes.results)
    app.router.add_get(r"/page/episode/{trial:\d{1,9}}/{serial:\d{1,18}}", routes.episode)


class _Routes:
    """Files are read off the serving loop, one job at a time, and open pages share the result."""

    def __init__(self, run: Path, live: Callable[[], dict[str, Any]]) -> None:
        self._run, self._live = run, live
        self._busy = asyncio.Lock()
        self._results, self._tag, self._stale_at = b"", "", 0.0

    async def shell(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(page, None)
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=_HEADERS)

    async def live(self, request: web.Request) -> web.Response:
        return _json(as_json(self._live()))

    async def results(self, request: web.Request) -> web.Response:
        async with self._busy:
            if time.monotonic() >= self._stale_at:
                try:
                    await asyncio.to_thread(self._read_results)
                except LongreinError as error:
                    return _error(str(error), 500)
        unchanged = request.headers.get("If-None-Match") == self._tag
        response = web.Response(status=304, headers=_HEADERS) if unchanged else _json(self._results)
        response.headers["ETag"] = self._tag
        return response

    async def episode(self, request: web.Request) -> web.Response:
        trial, serial = int(request.match_info["trial"]), int(request.match_info["serial"])
        start = request.query.get("start", "0")
        if not start.isdecimal() or len(start) > 18:
            return _error("start must be a whole number", 400)
        async with self._busy:
            try:
                body = await asyncio.to_thread(self._read_episode, trial, serial, int(start))
            except LongreinError as error:
                return _error(str(error), 500)
        return _json(body) if body else _error(f"episode {serial} is not in the recording", 404)

    def _read_results(self) -> None:
        from longrein.web.results import results

        started = time.thread_time()
        self._results = as_json(results(self._run, LISTED_EPISODES))
        self._tag = f'"{zlib.crc32(self._results):x}"'
        self._stale_at = time.monotonic() + (time.thread_time() - started) / DUTY

    def _read_episode(self, trial: int, serial: int, start: int) -> bytes | None:
        from longrein.web.inspector import inspect

        details = inspect(self._run / f"trial_{trial}", serial, start)
        return as_json(details) if details else None


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS)


def _error(message: str, status: int) -> web.Response:
    return _json(as_json({"error": message}), status)
