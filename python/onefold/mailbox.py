"""Work on an event loop beside the engine: see src/host/mailbox.h."""

import asyncio
import json
import queue
import resource
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Message = dict[str, Any]
_Result = TypeVar("_Result")
_SECONDS_TO_CLOSE = 30


class Mailbox:
    """A subclass's handle() and shut() run on the loop."""

    def __init__(self) -> None:
        # Each client and each worker takes a descriptor, and the usual soft limit is 1,024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._outgoing: queue.SimpleQueue[Message | BaseException] = queue.SimpleQueue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def handle(self, message: Message) -> None:
        raise NotImplementedError

    async def shut(self) -> None:
        raise NotImplementedError

    def post(self, message: Message) -> None:
        self._outgoing.put(message)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def submit(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """From another thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def send(self, messages: str) -> None:
        self._loop.call_soon_threadsafe(lambda: self.spawn(self._handle_all(messages)))

    def receive(self, seconds: float) -> str:
        try:
            messages = [self._outgoing.get(timeout=seconds)]
        except queue.Empty:
            return "[]"
        messages += [self._outgoing.get() for _ in range(self._outgoing.qsize())]
        for message in messages:
            if isinstance(message, BaseException):
                raise message
        return as_json(messages).decode()

    def close(self) -> None:
        self.submit(self._close()).result(_SECONDS_TO_CLOSE)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_SECONDS_TO_CLOSE)
        self._loop.close()

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.shut()

    async def _handle_all(self, messages: str) -> None:
        for message in json.loads(messages):
            self.handle(message)

    def _reap(self, task: asyncio.Task[None]) -> None:
        """A fault of ours ends the job, where the loop would only log it."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._outgoing.put(error)


def as_json(value: Any) -> bytes:
    """One line. Half a surrogate pair, which Python's text may hold and JSON's may not, becomes "?"."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")
