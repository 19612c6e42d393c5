"""`Feed`: every step's batch, as a pure function of the arguments and the step number."""

import inspect
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec

from stepfeed.batch.batch import Batch, import_torch
from stepfeed.batch.gather import Part, gather, share
from stepfeed.cache.store import Cache
from stepfeed.encode.options import Encoding
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.encode.tokenizer.loading import load_tokenizer
from stepfeed.encode.words import WORD_FEATURES
from stepfeed.errors import ConfigError, StateMismatchError, check_choice, check_flag, check_int, warn
from stepfeed.feed.explain import Span, spans_of
from stepfeed.feed.loader import Loaded, Loader
from stepfeed.feed.pool import Pool
from stepfeed.feed.ranks import coordinates
from stepfeed.feed.state import Data, Phase, State, Stream, check_state, compact, parse_state
from stepfeed.feed.stats import Stats
from stepfeed.feed.workers import default_workers
from stepfeed.plan.packing import Packer
from stepfeed.plan.steps import Position, Run, Timeline
from stepfeed.plan.windows import DEFAULT_WINDOW_BYTES, Windows
from stepfeed.recipe import Recipe
from stepfeed.sources.source import Sources, named_sources

_A_HANDFUL = 5


class Feed:
    """Packed batches from raw files. docs/feed.md describes each argument.

    Threads, timing, the cache, the number of ranks and restarts never change a batch. `batch_size` counts rows over
    all ranks. Use a feed from one thread at a time.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        tokenizer: Any = None,
        eos_token: str | None = None,
        pad_id: int | None = None,
        seq_len: int,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_window: int = DEFAULT_WINDOW_BYTES,
        epochs: float | None = None,
        max_steps: int | None = None,
        packing: str = "auto",
        too_long: str = "truncate",
        drop_last: bool = False,
        pad_to_multiple_of: int | None = None,
        drop_unknown: bool = False,
        escape_special_tokens: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        template_args: Mapping[str, Any] | None = None,
        role_markers: bool | Mapping[str, str] = False,
        train_on: str = "assistant",
        split_turns: bool = True,
        word_positions: bool = False,
        keep_fields: Sequence[str] = (),
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        prefetch: int = 1,
        tensors: str = "torch",
    ) -> None:
        self._seq_len = check_int("seq_len", seq_len, 2)
        self._batch_size = check_int("batch_size", batch_size, 1)
        self._max_steps = math.inf if max_steps is None else check_int("max_steps", max_steps, 1)
        if epochs is None:
            epochs = 1 if max_steps is None else math.inf
        self._epochs = math.inf if epochs == math.inf else check_int("epochs", epochs, 1)
        self._drop_last = check_flag("drop_last", drop_last)
        self._multiple = None if pad_to_multiple_of is None else check_int("pad_to_multiple_of", pad_to_multiple_of, 1)
        seed, shuffle = check_int("seed", seed), check_flag("shuffle", shuffle)
        shuffle_window = check_int("shuffle_window", shuffle_window, 1)
        workers = default_workers() if workers is None else check_int("workers", workers, 0)
        prefetch = check_int("prefetch", prefetch, 0)
        pad_id = None if pad_id is None else check_int("pad_id", pad_id, 0)
        self._given_coordinates = rank, world_size
        coordinates(rank, world_size)
        as_numpy = check_choice("tensors", tensors, ("torch", "numpy")) == "numpy"
        self._to_torch = None if as_numpy else import_torch().from_numpy
        encoding = Encoding(
            drop_unknown=drop_unknown,
            word_positions=word_positions,
            keep_fields=keep_fields,
            escape_special_tokens=escape_special_tokens,
            chat_template=chat_template,
            template_args=template_args,
            role_markers=role_markers,
            train_on=train_on,
            split_turns=split_turns,
        )
        self._extras, self._keep_fields = WORD_FEATURES if word_positions else (), tuple(keep_fields)
        cache = Cache(cache_dir)

        def load() -> Tokenizer | None:
            return None if tokenizer is None else load_tokenizer(tokenizer, eos_token, cache.folder)

        self._pool = pool = Pool(named_sources(sources), encoding, load, packing, too_long)
        if self._multiple and pool.packing != "none":
            raise ConfigError('pad_to_multiple_of needs packing="none": packed rows are always seq_len wide.')
        self._pad_id = _default_pad_id(pool.tokenizer) if pad_id is None else pad_id
        self._options = {
            "seed": seed,
            "shuffle": shuffle,
            "shuffle_window": shuffle_window,
            "drop_last": drop_last,
            "pad_id": self._pad_id,
            "pad_to_multiple_of": self._multiple,
        }
        self._windows = Windows(len(pool.chunks), pool.chunks.total_bytes, shuffle_window, seed if shuffle else None)
        packer = Packer(self._seq_len, pool.packing, pool.too_long)
        self._loader = Loader(pool, self._windows, packer, cache, workers, prefetch)
        weakref.finalize(self, self._loader.stop)
        self._timeline = self._new_timeline()
        self._stats = Stats(pool.names)
        self._step, self._position = 0, Position()
        self._resuming = self._warned_short = False

    @classmethod
    def from_recipe(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """The feed that a recipe's `data` section describes."""
        return cls(**Recipe.load(path).data(inspect.signature(cls), overrides))

    @property
    def seq_len(self) -> int:
        return self._seq_len

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def tokens_per_step(self) -> int:
        """Positions in a step over all ranks, padding included."""
        return self._batch_size * self._seq_len

    @property
    def rank(self) -> int:
        return coordinates(*self._given_coordinates)[0]

    @property
    def world_size(self) -> int:
        return coordinates(*self._given_coordinates)[1]

    def __iter__(self) -> Iterator[Batch]:
        """Starts at step 0; the first one after `load_state_dict` starts at the saved step."""
        if not self._resuming:
            self._step, self._position = 0, Position()
        self._resuming = False
        return _Steps(self)

    def __getitem__(self, step: int) -> Batch:
        """That step's batch. The position does not move."""
        epoch, runs = self._find(step)
        return self._batch(int(step), epoch, runs, *coordinates(*self._given_coordinates))

    def explain(self, step: int) -> list[Span]:
        """The spans of the whole step, over all ranks, each with its file and line."""
        return spans_of(self._find(step)[1], self._pool)

    def num_steps(self) -> int:
        """Exact, so it encodes whatever is not cached yet, unless only `max_steps` ends the run."""
        if self._epochs < math.inf:
            return self._timeline.seek(self._max_steps, self._loader.rows_in)[0]
        if self._max_steps == math.inf:
            raise ConfigError("An endless feed has no number of steps. Set max_steps, or a finite number of epochs.")
        return int(self._max_steps)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position after the last batch handed out, or just before `step`: small JSON, equal on all ranks."""
        state = self._state(self._step, self._position) if step is None else self._state(int(step), self._seek(step))
        return dict(msgspec.to_builtins(state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration start at the saved step, on any number of ranks."""
        saved = parse_state(state)
        check_state(saved, self._state(0, Position()))
        stream = saved.streams[0]
        if stream.window >= self._windows.count(stream.epoch):
            raise StateMismatchError(f"The state stands in window {stream.window}, which this data does not have.")
        self._step, self._position = saved.step, Position(stream.epoch, stream.window, stream.row)
        self._resuming = True
        self._timeline = self._new_timeline()
        self._timeline.remember(self._step, self._position)

    def stats(self) -> dict[str, Any]:
        """What this feed's iteration has covered so far, over all ranks."""
        epoch, window, row = self._position
        start, stop = self._windows.start(epoch, window), self._windows.start(epoch, window + 1)
        within = row and row / self._loader.rows_in(epoch, window)
        passes = epoch + (start + within * (stop - start)) / len(self._pool.chunks)
        return self._stats.report(passes) | {"encoded_chunks": self._loader.encoded_chunks}

    def close(self) -> None:
        """Stop the threads and release the windows. Using the feed again starts new ones."""
        self._stats.settle()
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_timeline(self) -> Timeline:
        return Timeline(self._windows, self._batch_size, self._epochs, self._drop_last)

    def _state(self, step: int, position: Position) -> State:
        pool = self._pool
        data = Data(len(pool.chunks.files), pool.chunks.total_bytes, pool.chunks.identity.get())
        options = compact({**pool.encoding(), "packing": pool.packing, "too_long": pool.too_long})
        return State(
            step=step,
            epochs=None if self._epochs == math.inf else int(self._epochs),
            max_steps=None if self._max_steps == math.inf else int(self._max_steps),
            options=compact(self._options),
            phases=[Phase(0, self._batch_size, self._seq_len)],
            streams=[Stream(data, options, *position)],
        )

    def _seek(self, step: int) -> Position:
        if check_int("step", step) < 0:
            raise IndexError(f"Steps count from 0, so there is no step {step}.")
        if step > self._max_steps:
            raise IndexError(f"There is no step {step}: max_steps is {self._max_steps}.")
        reached, position = self._timeline.seek(int(step), self._loader.rows_in)
        if reached < step:
            raise IndexError(f"There is no step {step}: the feed has {reached} steps.")
        return position

    def _find(self, step: int) -> tuple[int, list[tuple[Loaded, Run]]]:
        position = self._seek(step)
        taken = None if step == self._max_steps else self._timeline.take(int(step), position, self._loader.rows_in)
        if taken is None or not taken.runs:
            raise IndexError(f"There is no step {step}: the feed has {step} steps.")
        return taken.epoch, [(self._loader.window(taken.epoch, run.window), run) for run in taken.runs]

    def _batch(self, step: int, epoch: int, runs: list[tuple[Loaded, Run]], rank: int, world_size: int) -> Batch:
        parts = [Part(loaded.window, run.start, run.stop) for loaded, run in runs]
        rows, width = -(-self._batch_size // world_size), self._seq_len
        if self._multiple:
            longest = max(int(part.row_lengths.max()) for part in parts)
            width = -(-longest // self._multiple) * self._multiple
        own = share(parts, rank * rows, rows)
        arrays: dict[str, Any] = gather(own, rows, width, self._pad_id, self._extras)
        if self._to_torch:
            arrays = {key: self._to_torch(array) for key, array in arrays.items()}
        targets = sum([part.targets for part in parts])
        batch = Batch(arrays, step, epoch, targets, max(targets, 1) / world_size, self._pool.packing != "none")
        if self._keep_fields:
            attachments = [part.window.attachments(span) for part in own for span in part.spans]
            batch.fields = {name: [fields.get(name) for fields in attachments] for name in self._keep_fields}
        return batch


class _Steps:
    """Not a generator, which would seem exhausted after an error or Ctrl-C: this one stays at its step."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._step, self._position = feed._step, feed._position
        self._coordinates = coordinates(*feed._given_coordinates)
        self._entered: dict[tuple[int, int], Loaded] = {}
        self._over = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        feed, step, stats = self._feed, self._step, self._feed._stats
        if self._over or step >= feed._max_steps:
            raise StopIteration
        began = time.perf_counter()
        epoch, taken, after, dropped_rows = feed._timeline.take(step, self._position, self._rows_in)
        stats.dropped_rows += dropped_rows
        if not taken:
            self._over = True
            self._entered.clear()
            self._check_pass(step)
            raise StopIteration
        runs = [(self._entered[epoch, run.window], run) for run in taken]
        batch = feed._batch(step, epoch, runs, *self._coordinates)
        if after[:2] != self._position[:2]:
            self._entered = {key: loaded for key, loaded in self._entered.items() if key == after[:2]}
            if self._position.epoch == 0 and after.epoch:
                self._check_pass(step + (epoch == 0))
        for loaded, run in runs:
            stats.add_rows(loaded, run.start, run.stop)
        stats.steps += 1
        stats.positions += feed._batch_size * batch["input_ids"].shape[1]
        stats.loss_tokens += batch.loss_tokens
        stats.seconds_waited += time.perf_counter() - began
        feed._step, feed._position = self._step, self._position = step + 1, after
        return batch

    def _rows_in(self, epoch: int, window: int) -> int:
        loaded = self._entered.get((epoch, window))
        if loaded is None:
            feed = self._feed
            feed._loader.read_ahead(epoch, window, feed._epochs)
            self._entered[epoch, window] = loaded = feed._loader.window(epoch, window)
            feed._stats.enter(loaded)
        return loaded.window.rows

    def _check_pass(self, steps: int) -> None:
        feed = self._feed
        if steps <= _A_HANDFUL and not feed._warned_short:
            feed._warned_short = True
            warn(
                f"A pass over the data is only {steps} step(s) of {feed._batch_size} rows of {feed._seq_len} tokens. "
                "Check that this is all the data, or lower batch_size or seq_len."
            )


def _default_pad_id(tokenizer: Tokenizer | None) -> int:
    ids = [tokenizer.named_id(name) for name in ("pad_token", "eos_token")] if tokenizer else []
    return next((number for number in ids if number is not None), 0)
