"""The endpoint of `onefold chat`: each line of standard input is a request, and its answer is streamed."""

import json
import os
import select
import sys
from typing import Any

from onefold.errors import RefusedError, printable

_INPUT = 0


class Terminal:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request | {"stream": True}
        self._messages: list[dict[str, str]] = []
        self._unread = b""
        self._number = 0
        self._answer: str | None = None  # while one is streamed
        self._is_thinking = False
        self._is_closed = False

    def send(self, messages: str) -> None:
        for message in json.loads(messages):
            if "chunks" in message:
                self._show(message)
            elif "body" in message:
                self._refuse(message["body"]["error"]["message"])
            elif message["do"] == "open":
                self._prompt("Type a message. /clear starts a new conversation, and Ctrl-D ends.\n")
            else:
                self._is_closed = True

    def receive(self, seconds: float) -> str:
        if self._is_closed:
            return json.dumps([{"is_closed": True}])
        line = self._next_line(seconds) if self._answer is None else None
        if line is None:
            return "[]"
        if line.strip() in ("", "/clear"):
            self._messages = [] if line.strip() else self._messages
            self._prompt()
            return "[]"
        self._messages.append({"role": "user", "content": line})
        self._answer = ""
        self._number += 1
        body = json.dumps(self._request | {"messages": self._messages})
        return json.dumps([{"request": self._number, "is_chat": True, "body": body}])

    def _next_line(self, seconds: float) -> str | None:
        if b"\n" not in self._unread and select.select([_INPUT], [], [], seconds)[0]:
            more = os.read(_INPUT, 1 << 16)
            self._is_closed = not more and not self._unread
            self._unread += more or (b"\n" if self._unread else b"")
        if b"\n" not in self._unread:
            return None
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode("utf-8-sig", errors="replace").removesuffix("\r")

    def _show(self, message: dict[str, Any]) -> None:
        assert self._answer is not None
        for chunk in message["chunks"]:
            delta = chunk["choices"][0]["delta"]
            if thought := delta.get("reasoning_content"):
                print(printable(thought), end="", file=sys.stderr, flush=True)
                self._is_thinking = True
            if self._is_thinking and (delta["content"] or message["is_last"]):
                print(end="\n\n", file=sys.stderr, flush=True)
                self._is_thinking = False
            print(printable(delta["content"]), end="", flush=True)
            self._answer += delta["content"]
        if message["is_last"]:
            print(flush=True)
            self._messages.append({"role": "assistant", "content": self._answer})
            self._answer = None
            self._prompt()

    def _refuse(self, reason: str) -> None:
        if not os.isatty(_INPUT):
            raise RefusedError(reason)
        self._messages.pop()
        self._answer = None
        self._prompt(f"error: {printable(reason)}. /clear starts a new conversation.\n")

    def _prompt(self, notice: str = "") -> None:
        if os.isatty(_INPUT):
            print(f"{notice}> ", end="", file=sys.stderr, flush=True)
