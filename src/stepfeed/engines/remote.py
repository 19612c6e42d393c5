"""The parts that the clients of vLLM and SGLang share: the handshake, control calls, and the check of logprobs."""

import asyncio
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from stepfeed.engines.engine import Invalid, Refused
from stepfeed.engines.generation import Generator, Request, Sampling
from stepfeed.engines.model import Model
from stepfeed.engines.server import Forbidden, NotFound, Server
from stepfeed.errors import EngineError, brief, printable
from stepfeed.workers.threads import in_thread

_PUBLISHED = re.compile(r"/weights/v\d+-[0-9a-f]{8}$")  # SGLang names its model after the folder that it last loaded
_CONTROL_SECONDS = 900.0
_NOISE = 0.1  # by which a logprob may differ between two runs of one prompt in bfloat16


class Card(msgspec.Struct):
    """A model or an adapter, as a server lists it."""

    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str = ""
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    """The reply of /v1/models."""

    data: list[Card]


class WeightVersion(msgspec.Struct):
    """The label of the weights that generated a stretch of a reply's tokens."""

    version: str


class ServerFacts(NamedTuple):
    """What a server says about how it holds its weights. The defaults stand for a server that does not say."""

    dtype: str | None = None  # as torch names it
    quantization: str | None = None
    has_own_drafter: bool = False  # whether a checkpoint from disk would go to a separate drafter too
    adapts_towers: bool = False  # whether it applies a LoRA to a vision tower
    transfer_backend: str | None = None  # of vLLM's weight-transfer interface


async def fetch_card(server: Server, model: Model, served_name: str | None) -> Card:
    """Return the card under which the server serves `model`, or raise `EngineError` if it serves another model."""
    try:
        cards = [card for card in (await server.call("/v1/models", None, _Cards)).data if not card.parent]
    except (NotFound, Refused) as failure:
        raise EngineError(f"{failure}. Check that this is the URL of a vLLM or SGLang server.") from None
    for card in cards:
        names = [name for given in (card.id, card.root) if given for name in (given, os.path.abspath(given))]
        if _PUBLISHED.search(card.id) or (model.name in names if served_name is None else card.id == served_name):
            return card
    raise EngineError(
        f"{server.name} serves {brief([card.id for card in cards], 200)}, not "
        f"{printable(served_name or model.name)}. If it is the same model, set served_name."
    )


class RemoteGenerator(Generator):
    """The client of a server that generates. Weight transports work with these clients."""

    kind: str  # its name in BACKENDS
    facts = ServerFacts()
    _temperature_advice: str  # how to get logprobs that include the temperature
    _always_penalises_logprobs = False  # even where the logprobs leave the temperature out
    _label_path: str
    _adapter_prefix: str  # the start of the paths that load and unload adapters

    def __init__(self, server: Server, card: Card, model: Model) -> None:
        self.name = server.name
        self._server = server
        self._card = card
        self._model = model

    async def greet(self) -> None:
        """Read the server's settings."""

    async def score(self, ids: Sequence[int], adapter: str | None) -> list[float] | None:
        """Return the logprob of each id but the first, or None if the server does not give them."""
        try:
            return await self._prompt_logprobs(ids, adapter)
        except (Refused, Invalid):
            return None
        except NotFound:
            if adapter:  # the server has restarted
                raise
            return None

    async def post(self, path: str, body: object = None) -> Any:
        """Make a control call with the admin key. Return the reply's JSON, or else its text."""
        data = await self._server.call(path, {} if body is None else body, bytes, _CONTROL_SECONDS, admin=True)
        try:
            reply = msgspec.json.decode(data)
        except ValueError:
            return data.decode(errors="replace")
        if isinstance(reply, dict) and reply.get("success") is False:
            raise Refused(f"{self.name}{path} failed: {brief(reply.get('message') or reply.get('error_message'), 300)}")
        return reply

    async def load_adapter(self, folder: str, name: str) -> None:
        """Load a LoRA adapter. vLLM's `load_inplace` is no use: it reads the folder again at every token."""
        try:
            await self.post(f"{self._adapter_prefix}/load_lora_adapter", {"lora_name": name, "lora_path": folder})
        except Refused:
            # A server that lived through an outage has the adapter already. No name is used twice.
            cards = await self._server.call("/v1/models", None, _Cards)
            if all(card.id != name for card in cards.data):
                raise

    async def unload_adapter(self, name: str) -> None:
        await self.post(f"{self._adapter_prefix}/unload_lora_adapter", {"lora_name": name})

    async def label(self) -> str | None:
        with suppress(NotFound, Forbidden, Refused):
            label = (await self._server.call(self._label_path, None, dict[str, Any])).get("weight_version")
            return None if label in (None, "default") else str(label)
        return None

    async def check_logprobs(self, sampling: Sampling) -> None:
        """Find out by trial what the logprobs mean, since both flags and environment variables change that."""
        tempered = sampling.temperature not in (0, 1)
        if not (tempered or sampling.truncates or sampling.penalises):
            return
        threshold = await self._best_logprob(Sampling(temperature=2.0)) + _NOISE
        includes_temperature = await self._best_logprob(Sampling(temperature=0.05)) > threshold
        if tempered and not includes_temperature:
            problem = f"leave the temperature out. {self._temperature_advice}, or set temperature=1"
        elif sampling.penalises and (includes_temperature or self._always_penalises_logprobs):
            problem = "include penalties. Do without frequency_penalty and min_new_tokens"
        elif sampling.truncates and await self._best_logprob(Sampling(temperature=2.0, top_k=2)) > threshold:
            problem = "are taken after top_p and top_k. Do without these"
        else:
            return
        raise EngineError(f"The logprobs of {self.name} would not be those that training computes: they {problem}.")

    async def _image_urls(self, request: Request) -> list[str]:
        if request.media is None:
            return []
        if request.unexpanded_ids is None:
            raise Refused("a server expands an image's marker itself, so a prompt with images cannot be token ids")
        return await asyncio.wrap_future(in_thread(request.media.urls))

    def _expansion_error(self, request: Request) -> EngineError:
        """Return the error for a server that expanded a prompt with images to other tokens than `request.ids`."""
        if request.continues:  # around images, servers tokenize some models' prompts anew
            return Refused(f"{self.name} changed the tokens of an episode with images")
        return EngineError(f"{self.name} makes other tokens of an image than the processor. Give both equal settings.")

    def _check_context(self, request: Request) -> None:
        longest = self._card.max_model_len
        if longest and len(request.ids) + request.max_new_tokens > longest:  # vLLM would silently cut the output
            raise EngineError(f"{self.name} has a context of {longest} tokens. Raise it to above seq_len.")

    @abstractmethod
    async def load_folder(self, folder: str, label: str) -> None:
        """Load a checkpoint while paused, forget the old weights' prefixes, and take the label."""

    @abstractmethod
    async def workers(self) -> int:
        """Return how many of the server's processes receive a broadcast."""

    @abstractmethod
    async def _prompt_logprobs(self, ids: Sequence[int], adapter: str | None) -> list[float]: ...

    @abstractmethod
    async def _best_logprob(self, sampling: Sampling) -> float:
        """Return the logprob of the likeliest token after a prompt that many tokens could follow."""
