"""Gets hidden states from a vLLM server."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec

from stepfeed.documents import Array
from stepfeed.encode.images.for_engines import EngineMedia
from stepfeed.engines.background import Background
from stepfeed.engines.engine import HiddenStates, Invalid, Refused, Unavailable
from stepfeed.engines.model import Model
from stepfeed.engines.remote import Card, fetch_card
from stepfeed.engines.server import Server
from stepfeed.engines.transfers import Transfer
from stepfeed.errors import EngineError
from stepfeed.notices import Notices
from stepfeed.retry import pause

_GRACE_SECONDS = 120.0  # how long a round trip goes on after its timeout, to remove what the server leaves


class _Choice(msgspec.Struct):
    """One sequence of a reply, where the completions endpoint echoes the prompt."""

    prompt_token_ids: list[int] | None = None


class _Completion(msgspec.Struct):
    """The reply of the completions endpoint, or of the chat endpoint, which echoes the prompt at this level."""

    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    prompt_token_ids: list[int] | None = None
    kv_transfer_params: dict[str, Any] | None = None


class Extraction(NamedTuple):
    """The layers whose hidden states a server extracts, and the transfer that delivers them."""

    layers: Sequence[int]
    transfer: Transfer
    seq_len: int
    notices: Notices


@dataclass(eq=False)
class VllmStates:
    """The client of a vLLM server that extracts hidden states."""

    server: Server
    background: Background
    model: Model
    served_name: str | None
    extraction: Extraction

    def __post_init__(self) -> None:
        self._layers, self._transfer, self._seq_len, self._notices = self.extraction
        self._card = Card("")
        self._id_prefix = f"stepfeed{uuid.uuid4().hex}"  # of every request, so that `close` finds their leftovers

    async def greet(self) -> None:
        self._card = await fetch_card(self.server, self.model, self.served_name)
        longest = self._card.max_model_len
        if longest and longest <= self._seq_len:
            self._notices.add(
                "short_context",
                f"{self.server.name} takes {longest - 1} tokens, and seq_len is {self._seq_len}, so the run will stop "
                "at the first longer span. Start it with a --max-model-len above seq_len, or lower seq_len.",
            )

    async def hidden_states(self, ids: Array, shown: EngineMedia | None) -> HiddenStates:
        longest = self._card.max_model_len
        if longest and len(ids) >= longest:
            raise EngineError(
                f"A span has {len(ids)} tokens, and {self.server.name} takes {longest - 1}. Start it with a "
                "--max-model-len above seq_len, or lower seq_len."
            )
        timeout = self.server.connection.timeout
        messages = None if shown is None else await self.background.blocking(shown.messages)
        if shown and not messages:
            raise Refused("vLLM takes images only in a conversation of one document, and this record is not one")
        trip = self.background.errand(self._round_trip(ids.tolist(), messages, timeout + _GRACE_SECONDS))
        await asyncio.wait([trip], timeout=timeout)
        if not trip.done():
            raise Unavailable(f"{self.server.name} did not deliver within the timeout of {timeout:g} s")
        return trip.result()

    async def close(self) -> None:
        await self.server.close()
        await self.background.blocking(self._transfer.sweep, self._id_prefix)

    async def _round_trip(self, ids: list[int], messages: Any, timeout: float) -> HiddenStates:
        deadline = time.monotonic() + timeout
        body: dict[str, Any] = {"model": self._card.id, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        body["request_id"] = f"{self._id_prefix}-{uuid.uuid4().hex[:12]}"
        if messages:  # the chat endpoint tokenizes anew, so it is only for images, which completions cannot take
            # Mistral's own tokenizer takes a last answer only if it is to be continued, and then omits its end.
            unclosed = "mistral" in self._card.id.lower() and ids[-1] not in self.model.end_ids()
            body |= {"messages": messages, "add_generation_prompt": False, "continue_final_message": unclosed}
        else:
            body["prompt"] = ids
        path = "/v1/chat/completions" if messages else "/v1/completions"
        reply = await self.server.call(path, body, _Completion, deadline - time.monotonic())
        handle = reply.kv_transfer_params
        if not handle:
            raise EngineError(f"{self.server.name} gives no hidden states. Start it with {self._required_flags()}")
        self._transfer.check(handle)
        try:
            polls = itertools.count()
            while not await self.background.blocking(self._transfer.is_ready, handle):
                if time.monotonic() > deadline:
                    raise Unavailable(f"{self.server.name} never finished writing the states")
                await asyncio.sleep(pause(next(polls), first=0.002, longest=0.05))
            if messages and reply.prompt_token_ids != ids:
                raise Refused(
                    f"{self.server.name} made other token ids of a chat. "
                    "It needs our processor and template, and a plain chat"
                )
            if not messages and reply.choices[0].prompt_token_ids != ids:
                raise Invalid(f"the token ids that {self.server.name} echoed do not match those sent")
            return await self.background.blocking(self._transfer.read, handle)
        finally:
            await self.background.blocking(self._transfer.remove, handle)

    def _required_flags(self) -> str:
        config = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(self._layers)}},
        }
        return f"--speculative_config '{json.dumps(config)}' and a --kv_transfer_config (see docs/teacher.md)."
