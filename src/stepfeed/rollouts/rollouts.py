"""`Rollouts`: a policy's own episodes as a feed, generated while it trains."""

import inspect
import itertools
import json
import math
import os
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import msgspec

from stepfeed.batch.arrays import import_torch
from stepfeed.batch.batch import Batch
from stepfeed.checks import check_choice, check_flag, check_int
from stepfeed.config.recipe import Recipe
from stepfeed.encode.images.encoder import MOST_PIXELS
from stepfeed.engines.launch import Launch
from stepfeed.engines.server import base_urls
from stepfeed.errors import ConfigError, warn
from stepfeed.notices import Notices
from stepfeed.pipeline.pipeline import default_pad_id
from stepfeed.pipeline.pixels import PixelStage
from stepfeed.pipeline.prefetch import Prefetcher
from stepfeed.rollouts import arguments
from stepfeed.rollouts.evaluation import Evaluation, evaluation_of
from stepfeed.rollouts.groups import Filter, Play, Reward
from stepfeed.rollouts.journal import JournalEntry, Rejection
from stepfeed.rollouts.leader import Leader, StartingPoint
from stepfeed.rollouts.producer import Producer
from stepfeed.rollouts.ranks import Follower, find_seat
from stepfeed.rollouts.run import Run
from stepfeed.rollouts.scheduler import PromptPosition
from stepfeed.rollouts.state import RolloutsState
from stepfeed.rollouts.stats import EpisodeStats
from stepfeed.rollouts.weights.proof import trainer_logprobs
from stepfeed.rollouts.weights.transports import Transport
from stepfeed.rollouts.weights.weights import Weights, finish_collectives
from stepfeed.rollouts.window import EpisodeSpan, EpisodeWindow, entry_of
from stepfeed.sources.source import Sources, named_sources
from stepfeed.workers.threads import default_workers

_COUNTED = ("retries", "missed_updates", "lost_replies", "cut_by_server")


class Rollouts:
    """Batches of rewarded episodes, in groups of one prompt. docs/rollouts.md describes each argument.

    Step `s` holds only tokens from the weights of versions `s - max_staleness` to `s`. Rank 0 generates, and the others
    read its journal in `run_dir`. Nothing is loaded or contacted before the first batch or `publish`.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        model: Any,
        reward: Reward | None = None,
        group_size: int = 8,
        groups_per_step: int,
        max_new_tokens: int,
        seq_len: int,
        run_dir: str | os.PathLike[str],
        keep_steps: int | None = None,
        max_staleness: int = 0,
        reproducible: bool = False,
        max_steps: int | None = None,
        epochs: float | None = None,
        seed: int = 0,
        shuffle: bool = True,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        frequency_penalty: float = 0.0,
        min_new_tokens: int = 0,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
        routed_experts: bool = False,
        play: Play | None = None,
        group_filter: Filter | None = None,
        min_group_size: int = 1,
        refill: int = 16,
        max_rejections: int | None = None,
        stragglers: str = "wait",
        reward_timeout: float = 60.0,
        episode_timeout: float = 7200.0,
        tokenizer: Any = None,
        chat_template: str | os.PathLike[str] | None = None,
        template_args: Mapping[str, Any] | None = None,
        escape_special_tokens: bool = False,
        processor: Any = None,
        image_root: str | os.PathLike[str] | None = None,
        allow_images_from: Sequence[str | os.PathLike[str]] = (),
        max_image_pixels: int = MOST_PIXELS,
        on_bad_record: str = "raise",
        packing: str = "whole",
        urls: str | Sequence[str] = (),
        launch: str | Launch | None = None,
        transport: str | Transport | None = None,
        prove_weights: bool = True,
        max_logprob_gap: float | None = None,
        device: str | None = None,
        served_name: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        keepalive: bool = True,
        timeout: float = 3600.0,
        retries: int = 4,
        concurrency: int = 1024,
        rank: int | None = None,
        world_size: int | None = None,
        data_parallel: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        tensors: str = "torch",
    ) -> None:
        given = SimpleNamespace(**locals())
        self._find_seat = partial(find_seat, rank, world_size, data_parallel)
        self._find_seat()
        self._gives_tensors = check_choice("tensors", tensors, ("torch", "numpy")) == "torch"
        if self._gives_tensors:
            import_torch()
        self._run = Run.of(given)
        self._notices = Notices()
        prompter = self._run.setup.generation.prompt_encoder
        if play is None:
            arguments.check_first_prompt(self._run.setup.prompts, prompter, self._notices)
        self._bias = arguments.describe_bias(self._run.setup.generation.sampling)
        self._stats = EpisodeStats(named_sources(sources))
        self._position = PromptPosition()
        self._last_id: str | None = None  # of the journal's entry for the last step handed out
        self._taken: JournalEntry | None = None
        self._producer: Producer | None = None
        self._version: int | None = 0
        self._restarts = 0
        self._reuses_groups = False  # whether the next start keeps the finished groups that the journal has
        self._role: Leader | Follower | None = None
        stages = [] if prompter.vision is None else [PixelStage(prompter.vision, default_workers())]
        self._prefetcher = Prefetcher(stages)
        weakref.finalize(self, self._prefetcher.stop)

    @classmethod
    def from_recipe(cls, path: str | os.PathLike[str] | Recipe, **overrides: Any) -> Self:
        """Make the rollouts that a recipe's `rollouts` section describes."""
        recipe = path if isinstance(path, Recipe) else Recipe.load(path)
        return cls(**arguments.from_recipe(recipe, inspect.signature(cls), overrides))

    @property
    def step(self) -> int:
        """The number of the next step: it follows the last batch handed out, or comes from a loaded state."""
        return self._position.step

    @property
    def version(self) -> int | None:
        """The version of the engines' weights. It is None after loading a state, until `publish`."""
        return self._version

    def __iter__(self) -> Self:
        """Go on from the last step handed out: weights cannot go back."""
        # A reproducible run waits, since a `publish` before the first batch replaces version 0.
        if self._version is not None and self.step < self._run.setup.rules.max_steps and not self._run.is_reproducible:
            self._allow_generating()
        return self

    def __next__(self) -> Batch:
        began = time.perf_counter()
        rules = self._run.setup.rules
        if self.step >= rules.max_steps:
            raise StopIteration
        if self._version is None or self._version < self.step - rules.max_staleness:
            if not self._position.open and self._run.setup.prompts.at(self._position.next) is None:
                raise StopIteration
            have = "A state was loaded" if self._version is None else f"The engines have version {self._version}"
            raise ConfigError(
                f"Step {self.step} needs weights of version {max(self.step - rules.max_staleness, 0)} or later. "
                f"{have}, so call publish(policy) first, on every rank."
            )
        if self._bias:
            bias, self._bias = self._bias, None
            warn(bias)
        self._notices.warn_pending()
        role = self._allow_generating()
        if self._taken is None:  # kept until it is handed out, so that Ctrl-C skips no step
            self._taken = role.take() if isinstance(role, Leader) else role.take(self.step)
        if self._taken is None:
            raise StopIteration
        window = EpisodeWindow(self._run.journal, self._taken)
        batch = self._batch(window)
        self._notices.warn_pending()
        if isinstance(role, Leader):
            role.prune()
        self._stats.add(window, batch, time.perf_counter() - began)
        self._position = self._taken.after
        self._last_id = self._taken.id
        self._taken = None
        return batch

    def publish(self, policy: Any, *, logprobs: Callable[[list[int]], Any] | None = None) -> None:
        """Give the engines these weights: after step `s`, as version `s + 1`. Call it on every rank.

        `policy` is a model, or an iterable of a checkpoint's names and whole tensors. For the latter, `logprobs(ids)`
        gives the policy's log-probability of each id but the first, with which the servers are compared.
        """
        run = self._run
        self._check_no_version_is_skipped()
        label = f"v{self.step}-{uuid.uuid4().hex[:8]}"
        sees_images = run.encoding.processor is not None
        weights = Weights(policy, self.step, label, run.transport.adapter_only, run.checkpoint, sees_images)
        try:
            expected = trainer_logprobs(weights, run.proof_tokens, logprobs, self._find_seat().leads)
            role = self._started_role(weights.adapts_towers)
            if isinstance(role, Leader):
                role.run(role.producer.catch_up())
                role.fleet.publish(weights, expected)
        finally:
            finish_collectives(weights)
        self._version = weights.version
        if self.step:
            self._allow_generating()

    def evaluate(self, sources: Sources, limit: int | None = None, *, samples: int = 1, seed: int = 0) -> Evaluation:
        """Play `samples` rewarded episodes for each of the first `limit` records. Ranks other than 0 get none."""
        check_int("samples", samples, 1)
        if self._version is None:
            raise ConfigError("A state was loaded, so call publish(policy) before evaluate.")
        role = self._started_role()
        if not isinstance(role, Leader):
            return Evaluation(samples=samples)
        with closing(self._run.setup.prompts.held_out(sources)) as held_out:
            numbers = itertools.count() if limit is None else range(check_int("limit", limit, 1))
            prompts = list(filter(None, itertools.takewhile(bool, map(held_out.at, numbers))))
        results = role.run(role.producer.evaluate(prompts, samples, check_int("seed", seed)))
        return evaluation_of(prompts, results, samples)

    def __getitem__(self, step: int) -> Batch:
        """Return a past step's batch, from the journal. No engine is needed."""
        return self._batch(EpisodeWindow(self._run.journal, entry_of(self._run.journal, step)))

    def explain(self, step: int) -> list[EpisodeSpan]:
        """Return a past step's episodes over all ranks, each with its prompt's file and line, reward and versions."""
        window = EpisodeWindow(self._run.journal, entry_of(self._run.journal, step))
        return [window.locate(span) for span in window.step_rows().spans()]

    def rejections(self, step: int) -> list[Rejection]:
        """Return the groups that were rejected while that step was made."""
        return entry_of(self._run.journal, step).rejected

    def add_server(self, url: str) -> None:
        """Add a server, which gets the current weights before any work."""
        [url] = base_urls([url])
        if self._run.engines.are_embedded:
            raise ConfigError("Servers cannot join the embedded engine. Start with urls.")
        if isinstance(self._role, Leader):
            self._role.run(self._role.fleet.add(self._run.engines.connector(url)))
        self._run.engines.urls.append(url)

    def remove_server(self, url: str) -> None:
        """Remove a server. Its running requests are made again on the other servers."""
        [url] = base_urls([url])
        role = self._started_role()
        if isinstance(role, Leader):
            role.run(role.fleet.remove(self._run.engines.connector(url).name))
        self._run.engines.urls[:] = [other for other in self._run.engines.urls if other != url]

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Return the position after the last batch, or just before an earlier `step`: JSON, equal on all ranks."""
        if isinstance(self._role, Leader):  # a resume needs the steps that only older weights than its own can sample
            self._role.run(self._role.producer.catch_up(self.step + self._run.setup.rules.max_staleness))
        if step is None or step == self.step:
            state = self._run.first_state.at(self._position, self._last_id)
        elif step == 0:
            state = self._run.first_state.at(PromptPosition(), None)
        else:
            entry = entry_of(self._run.journal, step - 1, needs_documents=False)
            state = self._run.first_state.at(entry.after, entry.id)
        return dict(msgspec.json.decode(msgspec.json.encode(state)))

    def load_state_dict(self, state: Mapping[str, Any], *, amend: bool = False) -> None:
        """Go on at the saved step, on any number of ranks. Then `publish` the weights that were saved with it.

        `amend=True` accepts other sampling, sizes and staleness, and generates all open groups anew.
        """
        saved = RolloutsState.parse(state)
        saved.check_resumable(self._run.first_state, check_flag("amend", amend))
        if self._run.setup.prompts.read_commits_of(json.loads(saved.prompts)):
            self.close()
            self._run = self._run.with_prompts_reread()
        self._run.setup.prompts.check_same_stream(json.loads(saved.prompts))
        position = PromptPosition(saved.step, saved.next, saved.open)
        self._run.journal.check(position, saved.last)
        if self._run.is_reproducible and not amend and self._find_seat().leads:
            self._run.steps_ahead(position, saved.last)
        self.close()
        self._position = position
        self._last_id = saved.last
        self._prepare_restart(reuses_groups=not amend)

    def num_steps(self) -> int:
        """Return the most steps that there can be. Rejections can use up the prompts sooner."""
        rules = self._run.setup.rules
        steps = rules.max_steps
        if self._run.epochs < math.inf:
            steps = min(steps, math.ceil(self._run.setup.prompts.count() / rules.groups_per_step))
        if steps == math.inf:
            raise ConfigError("Endless rollouts have no number of steps. Set max_steps, or a finite number of epochs.")
        return int(steps)

    def progress(self) -> float | None:
        """Return the share of the run that is over, or None if the run is endless."""
        if self._run.epochs == self._run.setup.rules.max_steps == math.inf:
            return None
        settled_prompts = self._position.next - len(self._position.open)
        share_of_prompts = settled_prompts / self._run.setup.prompts.count() if self._run.epochs < math.inf else 0
        return min(max(self.step / self._run.setup.rules.max_steps, share_of_prompts), 1.0)

    def stats(self) -> dict[str, Any]:
        """Return counts since this object was made. Only rank 0 has the counts of groups."""
        stats = self._stats.report()
        stats |= {kind: self._notices.counts[kind] for kind in _COUNTED}
        stats["bad_records"] = len(self._run.setup.prompts.bad_records())
        if self._producer is not None:
            stats |= self._producer.counters() | {"rejections": dict(self._producer.rejections)}
        if isinstance(self._role, Leader) and self._role.fleet.proof and self._role.fleet.proof.gap is not None:
            stats["publish_gap"] = self._role.fleet.proof.gap
        return stats

    def close(self) -> None:
        """Stop generating, and end the servers that were launched. To go on, load a state and publish."""
        self._taken = None
        if self._role is not None:
            self._role = None
            self._close_role()
            self._prepare_restart(reuses_groups=True)
        self._run.setup.prompts.close()
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare_restart(self, reuses_groups: bool) -> None:
        self._version = None if self.step else 0
        self._restarts += 1
        self._reuses_groups = reuses_groups

    def _check_no_version_is_skipped(self) -> None:
        rules = self._run.setup.rules
        skipped = math.inf if self._version is None else self._version + 1
        if self._run.is_reproducible and skipped < self.step and skipped + rules.max_staleness < rules.max_steps:
            raise ConfigError(
                f"A reproducible run needs every version of the weights, and version {skipped} was not published. "
                "Call publish(policy) after each step."
            )

    def _started_role(self, adapts_towers: bool = False) -> Leader | Follower:
        """Rank 0 leads: it generates and writes the journal. The other ranks follow the journal."""
        if self._role is None:
            seat = self._find_seat()
            start_name = f"{self._run.setup.settings_digest[:8]}-{self._restarts}-{self.step}"
            if seat.leads:
                name = None if seat.is_alone else start_name
                beginning = StartingPoint(self._position, self._last_id, self._reuses_groups, name, adapts_towers)
                self._role = Leader(self._run, self._notices, beginning)
                self._producer = self._role.producer
            else:
                self._role = Follower(self._run.journal, start_name, seat.process)
            self._close_role = weakref.finalize(self, self._role.close)
        return self._role

    def _allow_generating(self) -> Leader | Follower:
        role = self._started_role()
        if isinstance(role, Leader) and self._version is not None:
            role.run(role.producer.set_version(self._version))
        return role

    def _batch(self, window: EpisodeWindow) -> Batch:
        pad_id = default_pad_id(self._run.setup.generation.tokenizer)
        return window.batch(self._find_seat().data, pad_id, self._gives_tensors, self._prefetcher)


def run_of(rollouts: Rollouts) -> Run:
    """Return the insides of rollouts for stepfeed's own packages. They are not public."""
    return rollouts._run  # noqa: SLF001
