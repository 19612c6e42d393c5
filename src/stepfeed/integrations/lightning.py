"""A `Feed` as a Lightning data module."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from stepfeed.batch.batch import Batch
from stepfeed.feed.feed import Feed
from stepfeed.integrations.accumulation import micro_batches

__all__ = ["FeedDataModule"]


class FeedDataModule(LightningDataModule):  # type: ignore[misc]
    """Each of the feed's steps is cut into `accumulate_grad_batches` micro-batches.

    Training ends with the feed, whose passes are its own. Checkpoints include its state. `amend` goes to
    `Feed.load_state_dict`.
    """

    def __init__(self, feed: Feed, *, amend: bool = False) -> None:
        super().__init__()
        self.feed, self._amend = feed, amend
        self._latest: tuple[int, int] | None = None
        """The step that last reached the model, and how many updates had been made before it."""

    def train_dataloader(self) -> "_Loader":
        return _Loader(self._micro_batches)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Lightning reads ahead, and calls this only for the batch that it is about to train on."""
        if not isinstance(batch, _Sealed):
            return batch
        if not batch.part:
            self._latest = batch.batch.step, self.trainer.global_step
            # Lightning updates whenever this count divides. A checkpoint may come from another accumulation.
            progress = self.trainer.fit_loop.epoch_loop.batch_progress.current
            missing = -progress.ready % self.trainer.accumulate_grad_batches
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress, name, getattr(progress, name) + missing)
        return batch.batch

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, Batch):
            return batch.to(device, non_blocking=True)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        return self.feed.state_dict(self._untrained())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.feed.load_state_dict(state_dict, amend=self._amend)
        self._latest = None

    def _untrained(self) -> int | None:
        if self._latest is None:
            return None
        step, updates = self._latest
        return step + int(self.trainer.global_step > updates)

    def _micro_batches(self) -> Iterator["_Sealed"]:
        trainer = self.trainer
        if (step := self._untrained()) is not None:
            self.feed.seek(step)
        ranks = (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)
        for part, batch in micro_batches(self.feed, trainer.accumulate_grad_batches, ranks):
            self._latest = self._latest or (batch.step, trainer.global_step)
            yield _Sealed(part, batch)
        trainer.should_stop = True


class _Sealed:
    """No collection, or Lightning's precision plugins would take the batch apart."""

    def __init__(self, part: int, batch: Batch) -> None:
        self.part, self.batch = part, batch


class _Loader:
    def __init__(self, start: Callable[[], Iterator[_Sealed]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[_Sealed]:
        return self._start()
