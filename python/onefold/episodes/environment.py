"""Passes the engine's messages to each episode's worker, under a deadline, and an agent's requests back."""

import json
import pickle
import secrets
import socket
import tempfile
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any

import cloudpickle

from onefold import engine
from onefold.episodes.options import Options
from onefold.episodes.pool import SECONDS_TO_LOAD, EpisodeError, Worker, WorkerPool
from onefold.errors import Interrupted, RefusedError, printable
from onefold.mailbox import Mailbox, Message

_MOST_AGENT_REQUESTS = 4096
_MOST_AGENT_BYTES = 64 << 20


class Environment(Mailbox):
    def __init__(self, options: Options, functions: Mapping[str, Any]) -> None:
        super().__init__()
        self._options = options
        self._pool = WorkerPool()
        self._workers: dict[int, Worker] = {}  # by episode
        self._episodes: dict[bytes, int] = {}  # by an agent's key
        self._routes: Any = None
        self._url = ""
        self._description = ""
        sources = [source for source in (*options.tools, options.environment, options.gym) if source]
        try:
            pickled = {
                source: cloudpickle.dumps(functions[source]) for source in sources if source in functions
            }
            loading = self.submit(self._load(pickled))
            while wait([loading], timeout=0.1).not_done:
                if number := engine.core.requested_stop():
                    raise Interrupted(number)
            self._description = loading.result()
        except (EpisodeError, TypeError, pickle.PicklingError) as error:
            raise RefusedError(f"cannot use {', '.join(sources) or 'the agent'}: {error}") from None
        finally:
            if not self._description:
                self.close()

    def describe(self) -> str:
        return self._description

    def handle(self, message: Message) -> None:
        if "request" in message:
            self._routes.reply(message)
            return
        episode = message.pop("episode")
        if message["do"] != "release":
            self.spawn(self._act(episode, message))
        elif episode in self._workers:
            self._pool.give_back(self._workers.pop(episode))

    async def shut(self) -> None:
        for worker in self._workers.values():
            self._pool.end(worker)
        self._pool.close(has_loaded=bool(self._description))
        if self._routes is not None:
            await self._routes.stop()

    async def _load(self, pickled: dict[str, bytes]) -> str:
        description = await self._pool.load(self._options, pickled)
        description["loads_in_each"] = not description["can_fork"]
        if description["loads_in_each"]:
            self._pool.close(has_loaded=True)
            self._pool = WorkerPool(loads_in_each=True)
            await self._pool.load(self._options, pickled)
        worker = await self._pool.take()
        description |= await worker.ask({"do": "describe"}, SECONDS_TO_LOAD, "loading")
        self._pool.give_back(worker)
        if self._options.agent_command:
            await self._listen()
        return json.dumps(description)

    async def _listen(self) -> None:
        from onefold.serving.routes import ApiError, Routes, bearer_key

        def admit(request: Any) -> Message:
            if (episode := self._episodes.get(bearer_key(request))) is None:
                raise ApiError(
                    401, "the key is not that of an open episode; use OPENAI_API_KEY", "invalid_api_key"
                )
            return {"episode": episode}

        listener = socket.create_server(("127.0.0.1", 0))
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._routes = Routes(
            self._options.model,
            _MOST_AGENT_REQUESTS,
            _MOST_AGENT_BYTES,
            admit,
            self.post,
            has_completions=False,
        )
        await self._routes.start(listener)

    async def _act(self, episode: int, message: Message) -> None:
        is_sound = False
        try:
            if episode in self._workers:
                del message["seed"]
            else:
                self._workers[episode] = await self._pool.take()
            reply = await self._reply_to(episode, message)
            # Whatever an agent has left running ends with its worker.
            is_sound = message["do"] != "run"
        except (EpisodeError, OSError) as error:
            reply = {"failure": printable(str(error))}
        finally:
            if not is_sound and episode in self._workers:
                self._pool.end(self._workers.pop(episode))
        self.post(reply | {"episode": episode})

    async def _reply_to(self, episode: int, message: Message) -> Message:
        worker, seconds = self._workers[episode], self._options.tool_seconds
        if message["do"] == "run":
            return await self._run_agent(episode, message)
        if message["do"] != "call":
            name = "get_reward" if message["do"] == "close" and not self._options.gym else message["do"]
            return await worker.ask(message, seconds, f"{name}()")
        results = []
        for call in message.pop("calls"):
            results.append(await worker.ask(message | call, seconds, f"the tool {call['name']}"))
            message.pop("seed", None)
        return {
            "messages": [one["message"] for one in results],
            "errors": sum(one["is_error"] for one in results),
        }

    async def _run_agent(self, episode: int, message: Message) -> Message:
        key = secrets.token_hex(16)
        self._episodes[key.encode()] = episode
        try:
            with tempfile.TemporaryDirectory(prefix="onefold-", ignore_cleanup_errors=True) as folder:
                place = {"url": self._url, "key": key, "folder": folder}
                return await self._workers[episode].ask(
                    message | place, self._options.agent_seconds, "the agent"
                )
        finally:
            del self._episodes[key.encode()]
