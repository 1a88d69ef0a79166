"""The endpoint of `onefold serve`: where it listens, whom it admits, and how it stops."""

import asyncio
import hmac
import ipaddress
import os
import socket
import time
from urllib.parse import urlsplit

from aiohttp import web

from onefold.errors import RefusedError
from onefold.mailbox import Mailbox, Message
from onefold.serving.routes import ApiError, Routes, bearer_key


class Server(Mailbox):
    def __init__(
        self,
        host: str,
        port: int,
        key: str,
        model: str,
        most_requests: int,
        most_bytes: int,
        seconds_to_close: float,
    ) -> None:
        self._key = os.fsencode((key or os.environ.get("ONEFOLD_API_KEY", "")).strip())
        if not self._key and not _is_loopback(host):
            raise RefusedError(
                f"--host {host} lets other machines in; pass --api-key, or set ONEFOLD_API_KEY"
            )
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise RefusedError(
                f"cannot listen at {host}:{port} ({error.strerror}); check --host, or choose another --port"
            ) from None
        super().__init__()
        self._routes = Routes(model, most_requests, most_bytes, self._admit, self.post)
        self._seconds_to_close = seconds_to_close

    def handle(self, message: Message) -> None:
        if "request" in message:
            self._routes.reply(message)
        else:
            self.spawn(self._open() if message["do"] == "open" else self._drain())

    async def shut(self) -> None:
        await self._routes.stop()
        self._listener.close()

    async def _open(self) -> None:
        await self._routes.start(self._listener)
        host, port = self._listener.getsockname()[:2]
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

    async def _drain(self) -> None:
        self._routes.is_closing = True
        deadline = time.monotonic() + self._seconds_to_close
        while self._routes.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.post({"is_closed": True})

    def _admit(self, request: web.Request) -> Message:
        if self._key:
            if not hmac.compare_digest(bearer_key(request), self._key):
                raise ApiError(401, "the API key is wrong or missing", "invalid_api_key")
            return {}
        # A web page could otherwise reach loopback through the user's browser.
        for url in (f"//{request.host}", request.headers.get("Origin", "//localhost")):
            if not _is_loopback(_host_of(url)):
                raise ApiError(403, "without --api-key, only requests from and to localhost are served")
        return {}


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
