"""What the port offers besides the protocol. Each edge is imported when it is first asked for."""

from __future__ import annotations

import functools
from typing import Any

from aiohttp import web

from longrein.protocol.messages import PATH
from longrein.sources.server import Server
from longrein.sources.settings import ServerSettings


def add_rllib_route(server: Server, settings: ServerSettings) -> None:
    @functools.cache
    def bridge() -> Any:
        from longrein.rllib.bridge import RllibBridge

        return RllibBridge(server.service, settings.rllib_clients)

    async def handle(request: web.Request) -> web.StreamResponse:
        if request.content_type == "application/json":
            raise web.HTTPNotFound(text=f"Longrein takes JSON messages at {PATH}")
        response: web.StreamResponse = await bridge().handle(request)
        return response

    server.app.router.add_post("/", handle)
