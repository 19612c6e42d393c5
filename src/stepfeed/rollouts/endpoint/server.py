"""The endpoint's HTTP server. It listens on loopback, and each play has a key of its own."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from stepfeed.engines.background import Background
from stepfeed.rollouts.actor import Actor
from stepfeed.rollouts.endpoint import chat, responses
from stepfeed.rollouts.endpoint.calls import BadCall, Json
from stepfeed.rollouts.endpoint.watchdog import Watchdog
from stepfeed.rollouts.episode import Rejected

_LARGEST_BODY = 64 << 20
_BACKLOG = 4096
_AGENTS_FAULTS = {"too_long": "context_length_exceeded", "bad_record": None}  # with OpenAI's code for each
_PATHS = "/v1/chat/completions, /v1/responses and /v1/models"


@dataclass(eq=False)
class _Play:
    """A play whose key is valid."""

    actor: Actor
    calls: set[asyncio.Task[Any]] = field(default_factory=set)  # that are being answered
    stored: dict[str, list[Json]] = field(default_factory=dict)  # for the Responses API


class Endpoint:
    """The server of all plays of a run. It starts when a play first asks for its URL."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._lock = threading.Lock()  # an agent may run in a thread
        self._url = ""
        self._keys: dict[Actor, str] = {}
        self._plays: dict[str, _Play] = {}
        self._watchdog: Watchdog | None = None

    @property
    def was_blocked(self) -> bool:
        """Whether a play has called the endpoint while it kept the event loop from answering."""
        return self._watchdog is not None and self._watchdog.has_fired

    def url(self) -> str:
        with self._lock:
            if not self._url:
                listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)  # calls wait here for `_serve`
                self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
                self._watchdog = Watchdog(listener, self._background)
                self._background.submit(self._serve(listener))
            return self._url

    def key_of(self, actor: Actor) -> str:
        with self._lock:
            if actor not in self._keys:
                self._keys[actor] = key = f"sk-{secrets.token_urlsafe(24)}"
                self._plays[key] = _Play(actor)
            return self._keys[actor]

    def end_play(self, actor: Actor) -> None:
        """Withdraw the play's key, and stop answering the calls that it has left behind."""
        with self._lock:
            play = self._plays.pop(self._keys.pop(actor, ""), None)
        for call in play.calls if play else ():
            call.cancel()

    async def _serve(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=_LARGEST_BODY)
        application.router.add_route("*", "/{path:.*}", self._handle)
        # An answer whose caller has hung up is not finished, so that no unseen tokens are trained on.
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        self._background.at_stop(runner.cleanup)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()

    async def _handle(self, request: web.Request) -> web.Response:
        if self._watchdog is not None:
            self._watchdog.calls_come_through = True
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._plays:
            return _error(401, "This is not the key of a running play. Pass client.api_key.", "invalid_api_key")
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "stepfeed"}
            return _json({"object": "list", "data": [model]})
        answer = _ROUTES.get(request.path) if request.method == "POST" else None
        if answer is None:
            return _error(404, f"The endpoint has only {_PATHS}.")
        body = await request.read()
        play = self._plays.get(key)
        task = asyncio.current_task()
        if play is None or task is None:
            return _error(401, "The play has ended.", "invalid_api_key")
        play.calls.add(task)
        try:
            return await _reporting_errors(play.actor, partial(answer, play, body))
        finally:
            play.calls.discard(task)


async def _chat(play: _Play, body: bytes) -> web.Response:
    call = _decode(body, chat.ChatCall)
    reply = await chat.reply_to(call, play.actor)
    return _events(chat.stream_of(call, reply)) if call.stream else _json(reply)


async def _responses(play: _Play, body: bytes) -> web.Response:
    call = _decode(body, responses.ResponsesCall)
    reply = await responses.reply_to(call, play.actor, play.stored)
    return _events(responses.stream_of(reply)) if call.stream else _json(reply)


_ROUTES = {"/v1/chat/completions": _chat, "/v1/responses": _responses}


async def _reporting_errors(actor: Actor, answer: Callable[[], Awaitable[web.Response]]) -> web.Response:
    """Tell the agent of an error, and the play too: an agent may catch it, and its reward would then be wrong."""
    actor.has_agent = True
    try:
        return await answer()
    except BadCall as bad:
        refusal = Rejected("bad_record", str(bad))
    except Rejected as rejected:
        refusal = rejected
    except Exception as failure:
        actor.failure = actor.failure or failure
        return _error(500, str(failure))
    if refusal.kind not in _AGENTS_FAULTS:
        actor.failure = actor.failure or refusal
        return _error(500, refusal.reason)
    actor.refusal = refusal
    actor.notices.add(f"refused {refusal.kind}", f"An agent's call was refused: {refusal.reason.rstrip('.')}.")
    return _error(400, refusal.reason, _AGENTS_FAULTS[refusal.kind])


def _decode(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise BadCall(f"The request is malformed: {error}.") from None


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _events(events: Iterator[bytes]) -> web.Response:
    """Send a stream in one piece. Engines return whole answers, and an update may have to restart one."""
    return web.Response(body=b"".join(events), content_type="text/event-stream")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    kind = "server_error" if status == 500 else "invalid_request_error"
    response = _json({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)
    response.headers["x-should-retry"] = "false"  # stepfeed has already tried again
    return response
