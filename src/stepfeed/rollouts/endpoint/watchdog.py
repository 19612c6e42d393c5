"""Ends the deadlock of a `play` that waits for the endpoint without awaiting, and so stops the loop that serves it."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress

from stepfeed.engines.background import Background

BLOCKED = (
    "play blocks the event loop, so the endpoint cannot answer. Use openai.AsyncOpenAI, or run the agent and slow "
    "tools with `await asyncio.to_thread(…)`."
)
_TICK_SECONDS = 0.1
_MOST_TICKS = 100  # ticks are counted, since the clock also runs while the whole process is stopped
_MOST_TICKS_AGAIN = 3
_MOST_TICKS_LATER = 3000  # once calls have come through, a slow tool is the likelier cause


class Watchdog:
    """A thread that refuses new connections with an explanation while the event loop stands still."""

    def __init__(self, listener: socket.socket, background: Background) -> None:
        self.has_fired = False
        self.calls_come_through = False
        self._listener = listener
        self._background = background
        self._ticks = 0  # since the loop last ran
        listener.setblocking(False)
        background.submit(self._keep_resetting())
        threading.Thread(target=self._watch, name="stepfeed-watchdog", daemon=True).start()

    async def _keep_resetting(self) -> None:
        while True:
            self._ticks = 0
            await asyncio.sleep(_TICK_SECONDS)

    def _watch(self) -> None:
        while self._background.is_running:
            time.sleep(_TICK_SECONDS)
            self._ticks += 1
            most_ticks = _MOST_TICKS_LATER if self.calls_come_through else _MOST_TICKS
            if self._ticks > (_MOST_TICKS_AGAIN if self.has_fired else most_ticks):
                with suppress(OSError):  # nobody is waiting
                    self._refuse(self._listener.accept()[0])

    def _refuse(self, connection: socket.socket) -> None:
        self.has_fired = True
        body = json.dumps({"error": {"message": BLOCKED, "type": "invalid_request_error"}})
        head = f"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        with connection:
            connection.settimeout(_TICK_SECONDS)
            connection.sendall(f"{head}Connection: close\r\n\r\n{body}".encode())
            while connection.recv(1 << 16):  # closing with an unread request would reset the connection
                pass
