"""The client with which `play` generates an episode."""

import asyncio
from collections.abc import Mapping
from typing import Any

from stepfeed.checks import check_int
from stepfeed.errors import ConfigError
from stepfeed.rollouts.actor import Actor, Asking
from stepfeed.rollouts.endpoint.server import Endpoint
from stepfeed.rollouts.episode import Episode
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.prompts import Prompt


class Client:
    """One episode's access to the engines. `play` generates with it, or hands its URL and key to an agent."""

    def __init__(
        self,
        shared: GenerationSettings,
        fleet: Fleet,
        prompt: Prompt,
        key: tuple[int, int, int],
        endpoint: Endpoint | None = None,
    ) -> None:
        self._actor = Actor(shared, fleet, prompt, key)
        self._endpoint = endpoint

    @property
    def base_url(self) -> str:
        """The URL of an OpenAI-compatible endpoint on this machine."""
        return self._served().url()

    @property
    def api_key(self) -> str:
        """The key that makes the endpoint's calls part of this play. It is valid until `play` returns."""
        return self._served().key_of(self._actor)

    async def generate(self, prompt: Any = None, *, max_new_tokens: int | None = None) -> Episode:
        """Answer `prompt`: messages, plain text, or a mapping like a record. By default, answer the record's prompt.

        Messages that extend an earlier episode's messages continue that episode, as `reply` does.
        """
        fields = prompt if prompt is None or isinstance(prompt, Mapping) else {"prompt": prompt}
        return (await self._actor.answer(fields, _asking(max_new_tokens))).episode

    async def reply(self, episode: Episode, messages: Any, *, max_new_tokens: int | None = None) -> Episode:
        """Add a user's text, or messages such as a tool's results, and answer again. `episode` is not changed.

        If the messages leave no room in `seq_len`, the episode comes back without them, with the stop reason `length`.
        """
        await asyncio.sleep(0)
        return await self._actor.reply(episode, messages, _asking(max_new_tokens))

    def _served(self) -> Endpoint:
        if self._endpoint is None:
            raise ConfigError("Only the client that rollouts give to play has an endpoint.")
        return self._endpoint


def actor_of(client: Client) -> Actor:
    """Return the insides of a client. This is a function so that `Client` gains no public member."""
    return client._actor  # noqa: SLF001


def _asking(max_new_tokens: int | None) -> Asking:
    return Asking(None if max_new_tokens is None else check_int("max_new_tokens", max_new_tokens, 1))
