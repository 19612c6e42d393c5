"""Plays a prompt's episodes with the user's functions, and rewards them."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from stepfeed.engines.engine import Failure, Unavailable
from stepfeed.errors import ConfigError, StepfeedError, brief
from stepfeed.notices import Notices
from stepfeed.rollouts.actor import Actor
from stepfeed.rollouts.client import Client, actor_of
from stepfeed.rollouts.endpoint.server import Endpoint
from stepfeed.rollouts.endpoint.watchdog import BLOCKED
from stepfeed.rollouts.episode import NOT_GENERATED, Episode, Rejected, sequences_of
from stepfeed.rollouts.rewards.workers import NeedsThread, RewardFailed, RewardWorkers, describe_error
from stepfeed.sources.records import Record
from stepfeed.workers.threads import in_thread

T = TypeVar("T")
Reward: TypeAlias = Callable[[Record, Episode], float | Awaitable[float]]
Play: TypeAlias = Callable[[Record, Client], Awaitable[Episode | float | None]]
Filter: TypeAlias = Callable[[Record, list[Episode]], bool | Awaitable[bool]]

_MOST_CALLS = 64  # of plain functions at once, each in a process or a thread
_USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)  # what the user's functions can raise


def rewards_differ(record: Record, episodes: Sequence[Episode]) -> bool:
    """A group filter that drops a group whose rewards are all equal, since all its advantages would be 0."""
    return len({episode.reward for episode in episodes}) > 1


class EpisodeTask(NamedTuple):
    """The user's functions that play, reward and filter episodes, with their limits."""

    reward: Reward | None
    play: Play | None
    group_filter: Filter | None
    min_group_size: int
    reward_timeout: float
    episode_timeout: float


class Player:
    """The caller of the user's functions. It turns their errors and timeouts into `Rejected`."""

    def __init__(self, task: EpisodeTask, endpoint: Endpoint, notices: Notices) -> None:
        self.untrained_tokens = 0  # that a play generated outside the episode which it returned
        self._task = task
        self._endpoint = endpoint
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._workers = task.reward and RewardWorkers(task.reward, task.reward_timeout, notices)

    async def play_group(self, record: Record, clients: Sequence[Client]) -> list[Episode]:
        """Play an episode with each client. One failure rejects the group, since the rest would be a biased sample."""
        results = await gather_or_cancel([asyncio.create_task(self.play_episode(record, client)) for client in clients])
        episodes = [episode for episode in results if episode is not None]
        if len(episodes) < self._task.min_group_size:
            raise Rejected("too_few", f"play gave {len(episodes)} episodes, fewer than min_group_size")
        if self._task.group_filter:
            await self._filter(self._task.group_filter, record, episodes)
        return episodes

    async def play_episode(self, record: Record, client: Client) -> Episode | None:
        """Return a rewarded episode, or None if `play` left it out."""
        record = copy.deepcopy(record)
        episode = self._episode_from(await self._play(record, client), actor_of(client))
        if episode is None:
            return None
        reward: object = episode.reward
        if reward is None and self._workers:
            reward = await self._reward(self._workers, record, episode)
        episode.reward = _check_reward(reward, "reward", "the reward")
        return episode

    async def close(self) -> None:
        if self._workers:
            await self._workers.close()

    async def _play(self, record: Record, client: Client) -> object:
        task = self._task
        actor = actor_of(client)
        try:
            async with asyncio.timeout(task.episode_timeout) as timeout:
                result = await (client.generate() if task.play is None else task.play(record, client))
        except _USER_ERRORS as error:
            _raise_if_cancelling(error)
            self._raise_if_failed(actor.failure or (error if isinstance(error, Rejected | StepfeedError) else None))
            if timeout.expired():
                raise Rejected("timeout", f"an episode took more than {task.episode_timeout:g} s") from None
            if task.play is None:
                raise
            raise actor.refusal or Rejected("play", f"play {describe_error(error)}") from None
        finally:
            self._endpoint.end_play(actor)
        self._raise_if_failed(actor.failure)
        return result

    def _raise_if_failed(self, failure: Exception | None) -> None:
        if self._endpoint.was_blocked:
            raise ConfigError(BLOCKED)
        if isinstance(failure, Failure) and not isinstance(failure, Unavailable):
            raise Rejected("engine", str(failure)) from None
        if failure is not None:
            raise failure

    def _episode_from(self, result: object, actor: Actor) -> Episode | None:
        """Return the episode that the result of `play` stands for."""
        is_number = hasattr(result, "__float__")
        is_judged_later = result is None and actor.has_agent and self._task.reward is not None
        if is_number or is_judged_later:
            if not actor.transcript.turns:
                raise actor.refusal or Rejected("play", "play gave a reward, and the policy has not answered")
            episode = copy.copy(actor.transcript.last_turn().episode)
            episode.reward = _check_reward(result, "reward", "play's reward") if is_number else None
        elif result is None:
            return None
        elif isinstance(result, Episode):
            episode = result
        else:
            raise Rejected("play", f"play must return an episode of its client or a reward, not {brief(result)}")
        if is_number or actor.has_agent:
            episode.sequences = actor.transcript.sequences()
        else:
            self.untrained_tokens += actor.transcript.count_tokens_outside(episode)
        if not _is_trainable(episode):
            raise Rejected("play", "play must return an episode of its client with its lists aligned")
        return episode

    async def _filter(self, group_filter: Filter, record: Record, episodes: list[Episode]) -> None:
        """Raise unless the filter accepts the group. It may change the episodes, so they are checked again."""
        verdict = await self._call("filter", group_filter, record, episodes)
        try:
            is_accepted = bool(verdict)
        except (ValueError, RuntimeError):
            raise Rejected("filter", f"group_filter must return true or false, not {brief(verdict)}") from None
        if not is_accepted:
            raise Rejected("filtered", "group_filter said no")
        if not episodes or not all(isinstance(episode, Episode) and _is_trainable(episode) for episode in episodes):
            raise Rejected("filter", "group_filter must leave some episodes in the list, with their lists aligned")
        for episode in episodes:
            episode.reward = _check_reward(episode.reward, "filter", "after group_filter, a reward")

    async def _reward(self, workers: RewardWorkers, record: Record, episode: Episode) -> object:
        """Call the reward function: in a worker process if it can run there."""
        seconds = self._task.reward_timeout
        with suppress(NeedsThread):
            async with self._calls, workers.worker() as child:
                try:
                    async with asyncio.timeout(seconds):
                        if child is not None:
                            return await workers.call(child, record, episode)
                except TimeoutError:
                    raise Rejected("reward", f"the reward function took more than {seconds:g} s") from None
                except RewardFailed as failure:
                    raise Rejected("reward", f"the reward function {failure}") from None
        assert self._task.reward is not None
        return await self._call("reward", self._task.reward, record, episode, why_here=workers.why_not)

    async def _call(self, kind: str, function: Callable[..., Any], *arguments: Any, why_here: str | None = None) -> Any:
        """Call a reward or a filter. A plain function gets its own thread, which is left behind if it never returns."""
        is_async = inspect.iscoroutinefunction(function)
        call = partial(function, *arguments)
        async with nullcontext() if is_async else self._calls:
            try:
                async with asyncio.timeout(self._task.reward_timeout) as timeout:
                    result = call() if is_async else await asyncio.wrap_future(in_thread(call))
                    return await result if inspect.isawaitable(result) else result
            except _USER_ERRORS as error:
                _raise_if_cancelling(error)
                cause = describe_error(error)
                if timeout.expired():
                    cause = f"took more than {self._task.reward_timeout:g} s"
                    if why_here and not is_async:
                        cause += f", and runs on: it cannot go to a worker process, since {why_here}"
                raise Rejected(kind, f"the {kind} function {cause}") from None


async def gather_or_cancel(tasks: Sequence[asyncio.Task[T]]) -> list[T]:
    """Return the results of the tasks. If one task fails, cancel the others."""
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _raise_if_cancelling(error: BaseException) -> None:
    """Raise if this task is being cancelled. Otherwise even a `CancelledError` is the user's function failing."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError from error


def _is_trainable(episode: Episode) -> bool:
    return all(
        len(sequence.input_ids) == len(sequence.logprobs) == len(sequence.versions)
        and max(sequence.versions, default=NOT_GENERATED) != NOT_GENERATED
        for sequence in sequences_of(episode)
    )


def _check_reward(reward: Any, kind: str, what: str) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(reward, str | bytes) and abs(float(reward)) < 1e30:
            return float(reward)
    raise Rejected(kind, f"{what} is {brief(reward)}, and must be a finite number")
