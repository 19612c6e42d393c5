"""Where a run's engines are: in this process, at URLs, or yet to be launched."""

import copy
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from stepfeed.engines.backends import BACKENDS, ServerSettings
from stepfeed.engines.generation import Generator
from stepfeed.engines.launch import Launch, LaunchedServers
from stepfeed.engines.model import Model
from stepfeed.engines.remote import fetch_card
from stepfeed.engines.server import Connection, Server
from stepfeed.errors import optional
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.replicas import EngineConnector


class ServerConnector:
    """The `EngineConnector` of a server at a URL."""

    def __init__(self, server: Server, model: Model, served_name: str | None) -> None:
        self.name = server.name
        self.close = server.close
        self._server = server
        self._model = model
        self._served_name = served_name

    async def connect(self) -> Generator:
        card = await fetch_card(self._server, self._model, self._served_name)
        backend = BACKENDS.get(card.owned_by, BACKENDS["vllm"])  # a proxy may name another owner
        client = backend.client(self._server, card, self._model)
        await client.greet()
        return client

    async def ping(self) -> None:
        await fetch_card(self._server, self._model, self._served_name)


class EmbeddedConnector:
    """The `EngineConnector` of the embedded engine. It has its own model, since it runs while the policy changes."""

    def __init__(self, model: Model, device: str | None) -> None:
        for module in ("torch", "transformers"):
            optional(module, "Rollouts without urls", "train")
        from stepfeed.engines.embedded_generator import EmbeddedGenerator
        from stepfeed.engines.local import load

        own_model = load(model, device, False) if model.loaded is None else copy.deepcopy(model.loaded)
        self._engine = EmbeddedGenerator(own_model)
        self.name = self._engine.name
        self.close = self._engine.close

    async def connect(self) -> Generator:
        return self._engine

    async def ping(self) -> None:
        pass


class Updates(NamedTuple):
    """How launched servers will get their weights."""

    adapters: int  # how many may be in use at once
    adapts_towers: bool
    takes_broadcasts: bool


class EngineSettings(NamedTuple):
    """The arguments of `Rollouts` that say which engines generate."""

    model: Model
    urls: list[str]
    launch: Launch | None
    served_name: str | None
    connection: Connection
    retries: int
    device: str | None

    @property
    def are_embedded(self) -> bool:
        return not (self.urls or self.launch)

    def connector(self, url: str, admin_key: str | None = None) -> EngineConnector:
        connection = self.connection._replace(admin_key=admin_key or self.connection.admin_key)
        return ServerConnector(Server(url, connection), self.model, self.served_name)

    def start(self, logs: Path, needs: GenerationSettings, updates: Updates, stack: ExitStack) -> list[EngineConnector]:
        """Return a connector for each engine. Servers that this launches end with `stack`."""
        if self.are_embedded:
            return [EmbeddedConnector(self.model, self.device)]
        connectors = list(map(self.connector, self.urls))
        if self.launch is not None:
            admin_key = self.connection.admin_key or secrets.token_urlsafe()
            settings = ServerSettings(
                model=self.model.name,
                revision=self.model.revision,
                admin_key=admin_key,
                tensor_shards=self.launch.size("t"),
                pipeline_stages=self.launch.size("p"),
                routed_experts=needs.routed_experts,
                is_tempered=needs.sampling.temperature not in (0, 1),
                **updates._asdict(),
            )
            launched = LaunchedServers(self.launch, settings, logs)
            stack.callback(launched.close)
            connectors += [self.connector(url, admin_key) for url in launched.urls]
        return connectors
