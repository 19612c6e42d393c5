"""Generates with a transformers model in this process."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from stepfeed.engines.decoding import Cohort, DecodingJob
from stepfeed.engines.embedded_states import as_engine_error
from stepfeed.engines.generation import GeneratedTokens, Request, Sampling
from stepfeed.engines.tensor_names import find_name, is_in_tower
from stepfeed.errors import ConfigError, StepfeedError, brief
from stepfeed.workers.threads import Workers

_MOST_ROWS = 1024
_ALLOWED_ROWS = 128  # a cohort within both limits always runs, since memory that torch has cached counts as taken
_ALLOWED_POSITIONS = 1 << 15
_CPU_BYTES = 4 << 30
_LOGIT_BYTES = 16  # sampling holds up to four float32 arrays of logits
_CACHED_PROJECTIONS = (".k_proj.weight", ".v_proj.weight")
_GATHER_SECONDS = 0.01


class EmbeddedGenerator:
    """The embedded engine as a `Generator`. It decodes with its own copy of the model, in a thread of its own."""

    name = "the embedded engine"

    def __init__(self, model: Any) -> None:
        self._model = model.eval().requires_grad_(False)
        self._thread = Workers(1)
        self._waiting = deque[DecodingJob]()
        self._unclaimed: dict[Request, DecodingJob] = {}  # decoded with a cohort, and not yet asked for
        self._paused = False
        self._label: str | None = None
        self._position_bytes = _position_bytes(model)
        self._logit_bytes = _LOGIT_BYTES * model.config.get_text_config().vocab_size

    async def check_logprobs(self, sampling: Sampling) -> None:
        pass

    async def label(self) -> str | None:
        return self._label

    async def generate(self, request: Request, adapter: str | None) -> GeneratedTokens:
        if request.cohort:
            job = self._job_in_cohort(request)
        else:
            job = DecodingJob(request)
            self._waiting.append(job)
            self._thread.submit(self._work)
        return await asyncio.wrap_future(job.future)

    async def pause(self) -> None:
        self._paused = True
        await asyncio.wrap_future(self._thread.submit(self._work))

    async def resume(self) -> None:
        self._paused = False

    async def close(self) -> None:
        self._paused = True
        self._thread.stop()

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]], label: str) -> None:
        """Copy new weights into the model, while the engine is paused. A tied tensor needs only one of its names."""
        self._label = None
        self._unclaimed = {}
        weights = self._model.state_dict(keep_vars=True)
        loaded = set()
        for name, tensor in tensors:
            own_name = find_name(name, weights)
            if own_name is None or weights[own_name].shape != tensor.shape:
                raise _misfit(name)
            weights[own_name].data.copy_(tensor)
            loaded.add(id(weights[own_name]))
        for name, tensor in weights.items():
            if id(tensor) not in loaded and not is_in_tower(name):  # a text-only policy has no tower
                raise ConfigError(f"The policy has no {brief(name)}, which the model of the rollouts has.")
        self._label = label

    def convert(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a checkpoint's tensors with the model's names and layouts. transformers loads them into a copy."""
        options = {"dtype": self._model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        copy, report = type(self._model).from_pretrained(
            None, config=self._model.config, state_dict=dict(tensors), **options
        )
        for name in (*report["unexpected_keys"], *(name for name, *_ in report["mismatched_keys"])):
            raise _misfit(name)
        return ((name, tensor) for name, tensor in copy.state_dict().items() if name not in report["missing_keys"])

    def _job_in_cohort(self, request: Request) -> DecodingJob:
        """Return the request's job in a batch of its cohort and nothing else.

        The last bits of a logit depend on the other rows of its batch. So the first request of a cohort decodes all
        its seeds, whether or not the others have come, and the others then find their replies.
        """
        if _key(request) not in self._unclaimed:
            jobs = [DecodingJob(request._replace(seed=seed)) for seed in request.cohort]
            for job in jobs:
                self._unclaimed.setdefault(_key(job.request), job)
            self._thread.submit(partial(self._work_apart, jobs))
        return self._unclaimed.pop(_key(request))

    @torch.inference_mode()
    def _work_apart(self, jobs: list[DecodingJob]) -> None:
        try:
            cohort = Cohort(self._model, jobs)
            while cohort.jobs and not self._paused:
                cohort.step()
        except Exception as error:  # torch and transformers raise every kind
            _fail(jobs, error)
            return
        for job in cohort.jobs:
            job.end("abort")

    @torch.inference_mode()
    def _work(self) -> None:
        jobs: list[DecodingJob] = []
        try:
            while (jobs or self._waiting) and not self._paused:
                time.sleep(_GATHER_SECONDS)  # a group's requests come one by one
                jobs = self._admit_waiting(jobs)
                cohort = Cohort(self._model, jobs)
                few_jobs = len(jobs) // 4
                # Admitting waiting jobs means reading every prompt anew, which pays once few jobs are left.
                while jobs and not self._paused and not (len(self._waiting) > len(jobs) and len(jobs) <= few_jobs):
                    cohort.step()
                    jobs = cohort.jobs
        except Exception as error:  # torch and transformers raise every kind
            _fail(jobs + self._take_waiting(), error)
            return
        for job in jobs + (self._take_waiting() if self._paused else []):
            job.end("abort")

    def _admit_waiting(self, jobs: list[DecodingJob]) -> list[DecodingJob]:
        """Return `jobs` and the waiting jobs that fit. On a GPU, a step takes hardly longer with many rows."""
        jobs = list(jobs)
        # Take only a part of the free memory, since a trainer may share the GPU.
        room = torch.cuda.mem_get_info(self._model.device)[0] // 3 if self._model.device.type == "cuda" else _CPU_BYTES
        longest = max((_most_positions(job) for job in jobs), default=0)
        while self._waiting and len(jobs) < _MOST_ROWS:
            longest = max(longest, _most_positions(self._waiting[0]))
            rows = len(jobs) + 1
            size = rows * (longest * self._position_bytes + self._logit_bytes)
            if jobs and size > room and not (rows <= _ALLOWED_ROWS and rows * longest <= _ALLOWED_POSITIONS):
                break
            jobs.append(self._waiting.popleft())
        return jobs

    def _take_waiting(self) -> list[DecodingJob]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


def _key(request: Request) -> Request:
    """Return a hashable request that is equal for requests with equal replies."""
    media: Any = request.media and request.media.key
    return request._replace(ids=tuple(request.ids), is_over=None, media=media, unexpanded_ids=None)


def _fail(jobs: list[DecodingJob], error: Exception) -> None:
    for job in jobs:
        if not job.future.done() and job.future.set_running_or_notify_cancel():
            job.future.set_exception(error if isinstance(error, StepfeedError) else as_engine_error(error))


def _misfit(name: str) -> ConfigError:
    return ConfigError(f"The policy's {brief(name)} does not fit the model of the rollouts. Use one model.")


def _most_positions(job: DecodingJob) -> int:
    return len(job.request.ids) + job.request.max_new_tokens


def _position_bytes(model: Any) -> int:
    """Estimate a position's bytes: its keys and values in each layer, and one layer's work while it is read."""
    config = model.config.get_text_config()
    projections = [weight for name, weight in model.named_parameters() if name.endswith(_CACHED_PROJECTIONS)]
    cached = sum(map(len, projections)) or 2 * config.num_hidden_layers * config.hidden_size
    return int((cached + 16 * config.hidden_size) * model.dtype.itemsize)
