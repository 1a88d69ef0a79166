"""OpenAI's routes. The engine reads the bodies and writes the replies, and this does the HTTP."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import http, web

from onefold.mailbox import Message, as_json

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_SECONDS_FOR_A_CLIENT = 60

# The error for malformed HTTP quotes the line, which may be the one with the key.
_LOG = logging.getLogger(__name__)
_LOG.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], http.HttpProcessingError))
)


class ApiError(Exception):
    def __init__(self, status: int, text: str, code: str | None = None) -> None:
        super().__init__(text)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": text, "type": kind, "param": None, "code": code}}


@dataclass
class Routes:
    model: str
    most_requests: int
    most_bytes: int
    # Raises an ApiError, or returns what the engine is to be told of this client.
    admit: Callable[[web.Request], Message]
    post: Callable[[Message], None]
    has_completions: bool = True

    def __post_init__(self) -> None:
        self.is_closing = False
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Queue[Message]] = {}
        self._started = int(time.time())
        self._runner: web.AppRunner | None = None

    @property
    def open_requests(self) -> int:
        return len(self._replies)

    async def start(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=self.most_bytes, middlewares=[_in_openai_form])
        application.router.add_get("/health", self._health)
        # Relax's agents differ on whether their base URL has the version.
        for base in ("/v1", ""):
            application.router.add_get(f"{base}/models", self._models)
            application.router.add_get(f"{base}/models/{{name:.+}}", self._models)
            application.router.add_post(f"{base}/chat/completions", self._complete)
            if self.has_completions:
                application.router.add_post(f"{base}/completions", self._complete)
        self._runner = web.AppRunner(
            application, handler_cancellation=True, logger=_LOG, access_log=None, shutdown_timeout=1
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    def reply(self, message: Message) -> None:
        if replies := self._replies.get(message["request"]):
            replies.put_nowait(message)

    async def stop(self) -> None:
        error = ApiError(503, "the server has stopped before the answer was whole")
        for number in self._replies:
            self.reply({"request": number, "status": error.status, "body": error.body})
        if self._runner is not None:
            await self._runner.cleanup()

    def _check_is_open(self) -> None:
        if self.is_closing:
            raise ApiError(503, "the server is stopping")

    async def _health(self, _request: web.Request) -> web.Response:
        self._check_is_open()
        return _json_response({"status": "ok", "open_requests": self.open_requests})

    async def _models(self, request: web.Request) -> web.Response:
        self.admit(request)
        model = {"id": self.model, "object": "model", "created": self._started, "owned_by": "onefold"}
        return _json_response(model if request.match_info else {"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        client = self.admit(request)
        self._check_is_open()
        if self.open_requests >= self.most_requests:
            raise ApiError(
                429, f"{self.most_requests} requests are open; try again later", "rate_limit_exceeded"
            )
        number = next(self._numbers)
        replies = self._replies[number] = asyncio.Queue()
        try:
            body = await self._read(request)
            is_chat = request.path.endswith("/chat/completions")
            self.post(client | {"request": number, "is_chat": is_chat, "body": body})
            return await _respond(request, replies)
        finally:
            # If it is not answered yet, its client has gone.
            del self._replies[number]
            self.post(client | {"request": number})

    async def _read(self, request: web.Request) -> str:
        try:
            return (await asyncio.wait_for(request.read(), _SECONDS_FOR_A_CLIENT)).decode("utf-8-sig")
        except asyncio.TimeoutError:
            raise ApiError(408, f"the request's body took more than {_SECONDS_FOR_A_CLIENT} s") from None
        except UnicodeDecodeError:
            raise ApiError(400, "the request is not UTF-8") from None
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(413, f"the request has more than {self.most_bytes} bytes; shorten it") from None


def bearer_key(request: web.Request) -> bytes:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


async def _respond(request: web.Request, replies: asyncio.Queue[Message]) -> web.StreamResponse:
    message = await replies.get()
    if "body" in message:
        return _json_response(message["body"], message["status"])
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
        await stream.prepare(request)
        while True:
            chunks = message.get("chunks") or [message["body"]]
            events = b"".join(b"data: " + as_json(chunk) + b"\n\n" for chunk in chunks)
            await asyncio.wait_for(stream.write(events), _SECONDS_FOR_A_CLIENT)
            if message.get("is_last", True):
                break
            message = await replies.get()
        await stream.write_eof(b"data: [DONE]\n\n")
    return stream


def _json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=as_json(body), status=status, content_type="application/json")


@web.middleware
async def _in_openai_form(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _json_response(error.body, error.status)
    except web.HTTPClientError as error:
        return _json_response(ApiError(error.status, error.reason).body, error.status)
