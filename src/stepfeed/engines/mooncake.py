"""Receives hidden states through a Mooncake store, in either layout of hs-connectors.

From 0.9 on, a handle `K` is one object, and the reply has its manifest. Before, each tensor was the object
`K:<name>`, and the manifest, with checksums, was `K:meta`.
"""

import re
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec
import numpy as np

from stepfeed.documents import Array
from stepfeed.engines.engine import Failure, HiddenStates, Invalid, Refused, Unavailable
from stepfeed.errors import ConfigError, EngineError, brief, optional, suggest
from stepfeed.notices import Notices
from stepfeed.tensor_files import DTYPES, Size, Unreadable, view_as_tensor

_NAMES = ("token_ids", "hidden_states")
_DTYPES = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}
_USUAL_BUFFER = 2 << 30
_KEY = re.compile(r"[\w-]+", re.ASCII)


class MooncakeSettings(msgspec.Struct, kw_only=True):
    """The settings for joining a store, under the names that the server's connector uses."""

    master_server_address: str = "127.0.0.1:50051"
    local_hostname: str = "localhost"
    metadata_server: str = "P2PHANDSHAKE"
    protocol: str = "tcp"
    device_name: str = ""
    local_buffer_size: int | None = None  # None for 2 GiB, or more if a span needs it

    @staticmethod
    def of(given: object) -> "MooncakeSettings":
        known_keys = MooncakeSettings.__struct_fields__
        for key in given if isinstance(given, Mapping) else ():
            if key not in known_keys:
                raise ConfigError(f"mooncake has no key {brief(key)}. {suggest(key, known_keys)}")
        try:
            return msgspec.convert(given, MooncakeSettings)
        except msgspec.ValidationError as error:
            raise ConfigError(f'mooncake must look like {{"master_server_address": "host:50051"}}: {error}.') from None


class _Tensor(msgspec.Struct):
    """One tensor's entry in a manifest."""

    shape: list[Size]
    dtype: str
    offset: Size = 0
    nbytes: Size = 0
    checksum: str | None = None


class _Manifest(msgspec.Struct):
    """The list of the tensors that the server stored for a request, or the server's error."""

    version: Literal[1] = 1
    tensors: dict[str, _Tensor] = {}
    error: str | None = None


class Mooncake:
    """A `Transfer` through a Mooncake store, which it joins at first need."""

    def __init__(self, settings: MooncakeSettings, most_values: int, notices: Notices) -> None:
        """`most_values` is the size of the longest span's states, which must pass through the buffer whole."""
        most_bytes = 4 * most_values + (1 << 20)  # in float32, and with the token ids
        size = settings.local_buffer_size or max(_USUAL_BUFFER, most_bytes)
        if size <= 2 * most_values:
            notices.add(
                "small_buffer",
                f"The states of seq_len tokens take at least {2 * most_values:,} bytes, so the longest spans will "
                f"fail. Raise mooncake.local_buffer_size from {size:,}, or leave it out.",
            )
        self._settings = msgspec.structs.replace(settings, local_buffer_size=size)
        self._readers = threading.Semaphore(max(size // most_bytes, 1))  # they share the buffer
        self._lock = threading.Lock()
        self._store: Any = None

    def check(self, handle: Mapping[str, Any]) -> None:
        if "handle" not in handle:
            raise EngineError(
                f"The server hands its states over as {brief(list(handle), 200)}, not through Mooncake. For files, "
                "set the teacher's shared_storage_path instead."
            )
        if not isinstance(handle["handle"], str) or not _KEY.fullmatch(handle["handle"]):
            raise Refused(f"the server named the Mooncake key {brief(handle['handle'])}, which no connector makes")

    def is_ready(self, handle: Mapping[str, Any]) -> bool:
        key = handle["handle"]
        return any(map(self._has, (f"{key}:error", key) if "tensors" in handle else (f"{key}:meta",)))

    def read(self, handle: Mapping[str, Any]) -> HiddenStates:
        key = handle["handle"]
        packed = "tensors" in handle  # the layout from 0.9 on
        try:
            if packed and not self._has(f"{key}:error"):
                manifest = msgspec.convert(handle, _Manifest)
            else:
                manifest = msgspec.json.decode(self._get(f"{key}:{'error' if packed else 'meta'}").data, type=_Manifest)
            if manifest.error is not None:
                raise Unreadable(f"the server reports {brief(manifest.error, 300)}")
            whole = self._get(key) if packed else None
            return HiddenStates(*(self._tensor(key, name, manifest, whole) for name in _NAMES))
        except (ValueError, Unreadable) as error:
            raise Invalid(f"the Mooncake object {key} cannot be used: {error}") from None

    def remove(self, handle: Mapping[str, Any]) -> None:
        suffixes = ("", ":error") if "tensors" in handle else (*(f":{name}" for name in _NAMES), ":meta")
        for suffix in suffixes:
            with suppress(Failure):  # the store evicts in time what is left
                self._open().remove(handle["handle"] + suffix, force=True)

    def sweep(self, mark: str) -> None:
        if self._store is not None:
            self._store.remove_by_regex(f".*{mark}.*", force=True)

    def _tensor(self, key: str, name: str, manifest: _Manifest, whole: Array | None) -> Array:
        if name not in manifest.tensors:
            raise Unreadable(f"it has no tensor {name!r}")
        tensor = manifest.tensors[name]
        data = self._get(f"{key}:{name}") if whole is None else whole[tensor.offset :][: tensor.nbytes]
        if tensor.checksum is not None and tensor.checksum != f"{zlib.crc32(data.data):08x}":
            raise Unreadable(f"the checksum of {name} is wrong")
        return view_as_tensor(name, data, _DTYPES.get(tensor.dtype), tensor.shape)

    def _has(self, key: str) -> bool:
        status = self._open().is_exist(key)
        if status not in (0, 1):
            raise Unavailable(f"the Mooncake master {self._settings.master_server_address} gave the status {status}")
        return bool(status)

    def _get(self, key: str) -> Array:
        with self._readers:
            data = self._open().get(key)
        if data:
            return np.frombuffer(data, np.uint8)
        raise Unreadable("it is gone, or larger than mooncake.local_buffer_size")

    def _open(self) -> Any:
        with self._lock:
            if self._store is None:
                store = optional("mooncake.store", "Mooncake", "mooncake").MooncakeDistributedStore()
                master, host, metadata_server, protocol, device, buffer_size = msgspec.structs.astuple(self._settings)
                # Lend the store 0 bytes of memory: objects that lay there would vanish when this process exits.
                if status := store.setup(host, metadata_server, 0, buffer_size, protocol, device, master):
                    raise Unavailable(f"the Mooncake master {master} cannot be joined ({status})")
                self._store = store
            return self._store
