"""The embedded engine's hidden states: from a transformers model in this process."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stepfeed.documents import Array
from stepfeed.encode.images.shown import Shown
from stepfeed.engines.engine import States
from stepfeed.errors import BadRecord, EngineError, StepfeedError, brief
from stepfeed.workers import Workers

T = TypeVar("T")


class EmbeddedStates:
    def __init__(self, model: Callable[[], Any], slots: Sequence[int]) -> None:
        """`model` loads it at first need."""
        self._model, self._slots, self._thread = model, slots, Workers(1)

    async def greet(self) -> None:
        await self._run(self._model)

    async def hidden_states(self, ids: Array, shown: Shown | None) -> States:
        """One span at a time: in a batch, its rounding would depend on its neighbours, and so on the world size."""
        from stepfeed.engines.local import states_of

        return States(ids, await self._run(lambda: states_of(self._model(), ids, self._slots, shown)))

    async def close(self) -> None:
        self._thread.stop()

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except (BadRecord, StepfeedError):
            raise
        except Exception as error:  # torch and transformers raise every kind
            raise failed(error) from error


def failed(error: Exception) -> EngineError:
    return EngineError(
        f"The embedded engine failed ({type(error).__name__}: {brief(str(error), 300)}). Check that seq_len fits the "
        "model and the device's memory."
    )
