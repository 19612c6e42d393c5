"""The checkpoint that the servers started from, as its files' headers describe it. Published tensors must fit it."""

import json
import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepfeed.documents import Array
from stepfeed.encode.tokenizer.pretrained import is_hub_name
from stepfeed.engines.model import Model
from stepfeed.engines.tensor_names import find_name, is_in_tower
from stepfeed.errors import ConfigError, brief, printable, warn
from stepfeed.tensor_files import DTYPES, Unreadable, open_tensors

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_NEVER_TRAINED = re.compile(r"inv_freq$|\.(?:attn|attention)\.(?:masked_)?bias$|(?:^|\.)mtp[._]")


class _Header(NamedTuple):
    """What a file says about one of its tensors."""

    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    path: Path | None  # None if the file is not on this machine


def layer_of(name: str) -> int | None:
    """Return the number of the language model's layer that holds the tensor, if any does."""
    match = None if is_in_tower(name) else _LAYER.search(name)
    return int(match[1]) if match else None


class Checkpoint:
    """A model's files. They are read at the first use."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.name = printable(model.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`. They are empty if the model was given as an object without files."""
        path = self._file("config.json")
        return dict(json.loads(path.read_bytes())) if path else {}

    @property
    def is_quantized(self) -> bool:
        return self._setting("quantization_config") is not None

    @cached_property
    def headers(self) -> dict[str, _Header]:
        """The tensors by name. A quantized checkpoint has none, since no policy's tensors look like its tensors."""
        if self.is_quantized:
            return {}
        index = self._file(INDEX_FILE)
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {_SINGLE_FILE}
        paths = [self._file(name, download=False) for name in sorted(files)]
        try:
            if not all(paths):
                return self._headers_on_hub() if self._model.revision else {}
            headers: dict[str, _Header] = {}
            for path in filter(None, paths):
                with open_tensors(path) as file:
                    entries = file.entries.items()
                    headers |= {name: _Header(entry.dtype, tuple(entry.shape), path) for name, entry in entries}
            return headers
        except (OSError, Unreadable) as error:
            warn(f"The headers of {self.name} cannot be read ({brief(error, 200)}), so no names or shapes are checked.")
            return {}

    @cached_property
    def dtype(self) -> str | None:
        """The type of most of the matrices, which servers use unless they are told otherwise."""
        counts = Counter(header.dtype for header in self.headers.values() if len(header.shape) > 1)
        return _FLOATS.get(counts.most_common(1)[0][0]) if counts else None

    def find(self, name: str) -> str | None:
        """Return the checkpoint's spelling of a tensor's name, or None if the checkpoint has no such tensor."""
        return find_name(name, self.headers) if self.headers else name

    def fit(self, name: str, tensor: Any) -> tuple[str, Any]:
        """Return the tensor with the checkpoint's name and layout, or raise `ConfigError`."""
        own_name = self.find(name)
        if own_name is None:
            raise self._misfit(f"has no tensor {brief(name, 120)}")
        shape = self.headers[own_name].shape if self.headers else tuple(tensor.shape)
        # transformers turns some models' stacked experts around when it loads them, and does not turn them back.
        if tensor.ndim == 3 and tensor.shape != shape and tensor.mT.shape == shape:
            tensor = tensor.mT
        if tensor.shape != shape:
            raise self._misfit(f"has {brief(own_name, 120)} as {list(shape)}, not as {list(tensor.shape)}")
        return own_name, tensor

    def is_tied_head(self, name: str) -> bool:
        """Return whether the tensor is a head that only repeats the embedding."""
        return name.endswith("lm_head.weight") and self._setting("tie_word_embeddings") is not False

    def needs_float32(self, name: str) -> bool:
        """Return whether a 16-bit checkpoint makes an exception for this tensor, as for some routers."""
        return name in self.headers and self.headers[name].dtype == "F32" and self.dtype != "float32"

    def check_complete(self, sent: Collection[str], layers_only: bool) -> None:
        """Raise `ConfigError` unless all tensors that the language model needs are among those that were `sent`."""
        for name in self.headers:
            if name in sent or is_in_tower(name) or self.is_tied_head(name) or _NEVER_TRAINED.search(name):
                continue
            layer = layer_of(name)
            # A layer past the last one predicts further tokens, for speculative decoding.
            if not layers_only if layer is None else layer < self._model.layers:
                raise self._misfit(f"has a tensor {brief(name, 120)}, which the policy lacks")

    def first_values(self, name: str, count: int) -> Array | None:
        """Return a tensor's first values as float32, or None if its file is not on this machine."""
        header = self.headers.get(name)
        if header is None or header.path is None or header.dtype not in _FLOATS:
            return None
        dtype = DTYPES[header.dtype]
        with open_tensors(header.path) as file:
            start, stop = file.entries[name].data_offsets
            return file.raw(start, min(start + count * dtype.itemsize, stop)).view(dtype).astype(np.float32)

    def _setting(self, key: str) -> Any:
        return self.config.get(key, (self.config.get("text_config") or {}).get(key))

    def _file(self, name: str, download: bool = True) -> Path | None:
        model = self._model
        if model.revision is None and not model.name:
            return None
        if Path(model.name).is_dir() or (download and model.revision):
            path = model.file(name)
        else:
            import huggingface_hub as hub

            found = is_hub_name(model.name) and hub.try_to_load_from_cache(model.name, name, revision=model.revision)
            path = found if isinstance(found, str) else None
        return Path(path) if path else None

    def _headers_on_hub(self) -> dict[str, _Header]:
        import huggingface_hub as hub

        try:
            files = hub.get_safetensors_metadata(self._model.name, revision=self._model.revision).files_metadata
        except Exception as error:  # the client's errors share no base
            raise Unreadable(type(error).__name__) from error
        tensors = [named for file in files.values() for named in file.tensors.items()]
        return {name: _Header(tensor.dtype, tuple(tensor.shape), None) for name, tensor in tensors}

    def _misfit(self, problem: str) -> ConfigError:
        return ConfigError(
            f"The policy does not fit the servers' checkpoint: {self.name} {problem}. Publish whole tensors of that "
            "model, under its names."
        )
