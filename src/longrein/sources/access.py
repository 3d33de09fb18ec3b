"""Who may come in: the listening socket, TLS, the token, and the checks on Host and Origin."""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import secrets
import socket
import ssl
from collections.abc import Mapping
from urllib.parse import urlsplit

from longrein.errors import SettingsError
from longrein.protocol.messages import TOKEN_PATTERN
from longrein.sources.settings import ServerSettings

_BACKLOG = 4096


class Access:
    """Binds at once, so that a busy port is found before anything else is set up."""

    def __init__(self, settings: ServerSettings) -> None:
        self.tls, self.certificate = _tls_context(settings), settings.certificate
        self.token = settings.token or _token_from_environment()
        self.socket = _listen(settings.host, settings.port)
        bound, self.port = self.socket.getsockname()[:2]
        if self.token is None and not is_loopback(bound):
            self.token = secrets.token_urlsafe(32)
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        everywhere = ipaddress.ip_address(bound).is_unspecified
        self.address = self._url(socket.gethostname() if everywhere else settings.host)
        """For simulators on any machine."""
        loopback = self._url("::1" if ":" in bound else "127.0.0.1")
        self.local_address = loopback if everywhere and not self.tls else self.address

    def objection(self, headers: Mapping[str, str], token: str | None) -> str | None:
        """Why a request may not come in, if it may not."""
        host, origin = headers.get("Host", "").lower(), headers.get("Origin", "").lower()
        if origin and origin.partition("://")[2] != host and not self.allows(origin):
            return "pages on other origins are refused unless server.allowed_origins lists them"
        if self.token is None:
            # A page can point its own name at 127.0.0.1, but it cannot change the Host it sends.
            return None if is_loopback(_hostname(host)) else "the Host must be a loopback address"
        if token is None:
            return "this server needs its token: pass token= or set LONGREIN_TOKEN"
        same = secrets.compare_digest(token.encode(errors="surrogatepass"), self.token.encode())
        return None if same else "the token is wrong"

    def allows(self, origin: str) -> bool:
        return origin.lower() in self._origins

    def _url(self, host: str) -> str:
        scheme, name = "https" if self.tls else "http", f"[{host}]" if ":" in host else host
        return f"{scheme}://{name}:{self.port}"


def _token_from_environment() -> str | None:
    token = os.environ.get("LONGREIN_TOKEN", "").strip()
    if token and not re.fullmatch(TOKEN_PATTERN, token):
        raise SettingsError("LONGREIN_TOKEN: expected printable ASCII with no spaces")
    return token or None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            advice = "set another server.port, or 0 for any free one"
            raise SettingsError(f"port {port} is already in use on {host}: {advice}") from None
        raise SettingsError(f"server.host: cannot listen on {host}:{port}: {error}") from None


def _tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.certificate is None:
        if settings.private_key is not None:
            raise SettingsError("server.private_key needs server.certificate")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.certificate, settings.private_key, password="")
    except (OSError, ValueError) as error:
        files = f"{settings.certificate} and its key"
        raise SettingsError(f"server.certificate: cannot load {files}: {error}") from None
    return context


def _hostname(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
