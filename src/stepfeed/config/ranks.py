"""Finds this process's data-parallel coordinates."""

import os
import sys
from typing import Any

from stepfeed.batch.rows import RankInfo
from stepfeed.checks import check_int
from stepfeed.errors import ConfigError, brief


def data_parallel_rank(rank: int | None, world_size: int | None, data_parallel: Any) -> tuple[int | None, int | None]:
    """Return the rank and the world size that the arguments give, directly or as `data_parallel`."""
    if data_parallel is None:
        return rank, world_size
    if rank is not None or world_size is not None:
        raise ConfigError("data_parallel sets rank and world_size. Pass one or the others.")
    return _rank_in_group(data_parallel)


def _rank_in_group(group: Any) -> tuple[int, int]:
    """Return the rank and the world size in the data-parallel dimension of a `DeviceMesh`, or in a process group."""
    if hasattr(group, "get_local_rank"):
        if group.ndim != 1:
            raise ConfigError(
                f"data_parallel is a mesh of {group.ndim} dimensions. Pass the data-parallel one, as in "
                'mesh["dp"]; for two of them, mesh["dp_replicate", "dp_shard"]._flatten().'
            )
        return group.get_local_rank(), group.size()
    if not (callable(getattr(group, "rank", None)) and callable(getattr(group, "size", None))):
        raise ConfigError(f"data_parallel must be a DeviceMesh or a process group with this rank, not {brief(group)}.")
    return group.rank(), group.size()


def find_rank(rank: int | None, world_size: int | None) -> RankInfo:
    """Return the rank from the arguments, else `torch.distributed`, else the environment, else a single process's."""
    if rank is None or world_size is None:
        detected_rank, detected_size = _detect_rank_and_size()
        if world_size is None:
            world_size = 1 if detected_size is None else detected_size
        if rank is None:
            rank = 0 if check_int("world_size", world_size, 1) == 1 else detected_rank
        if rank is None:  # guessing 0 would have every rank train on the same rows
            raise ConfigError(f"world_size is {world_size}, but the rank is unknown. Pass rank, or set RANK.")
    rank = check_int("rank", rank, 0)
    world_size = check_int("world_size", world_size, 1)
    if rank >= world_size:
        raise ConfigError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}.")
    return RankInfo(rank, world_size)


def _detect_rank_and_size() -> tuple[int | None, int | None]:
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _from_environment("RANK"), _from_environment("WORLD_SIZE")


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise ConfigError(f"The environment variable {name} must be a number, not {brief(value)}.")
    return int(value) if value else None
