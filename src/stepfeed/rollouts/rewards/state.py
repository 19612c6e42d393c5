"""Takes a fingerprint of all that a function can reach: its closure, its globals, and those of its helpers.

A worker process has copies of these values. So a function may run there only as long as neither side changes them.
The fingerprint is a hash of a pickle, which is never loaded.
"""

import enum
import functools
import gc
import io
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from stepfeed.encode.transforms.members import function_arguments, function_in

_LARGEST = 4 << 20  # it is pickled three times for each call
_UNFORKABLE = frozenset(
    {"torch", "transformers", "sentence_transformers", "jax", "tensorflow", "ray", "vllm", "sglang"}
)
_SETS_ALARMS = frozenset({"signal", "math_verify"})
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")


class NotCopyable(Exception):
    """An error for a function whose values cannot be copied. The message is a clause about the function."""


class FunctionState:
    """The values that one function can reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._package = _package_of(getattr(function, "func", function))
        self._modules = dict(sys.modules)  # a module that only a worker has imported is no shared state
        self._packages_seen: set[str] = set()

    @property
    def sets_alarms(self) -> bool:
        """Whether the function uses signals, which work only in a main thread. `fingerprint` finds that out."""
        return bool(self._packages_seen & _SETS_ALARMS)

    def fingerprint(self) -> int:
        sink = _BoundedSink()
        pickler = _Pickler(sink, 5)
        pickler.reduce = self._reduce
        try:
            pickler.dump(self._function)
        except NotCopyable:
            raise
        except Exception as error:  # an object's own way of pickling can raise anything
            raise NotCopyable("it holds something that cannot be copied, such as a lock or a connection") from error
        return xxhash.xxh3_64_intdigest(sink.getbuffer())

    def _reduce(self, value: Any) -> Any:
        """Return how to pickle a function, a class or a module: as its name, with the values that it can reach."""
        package = _package_of(value)
        self._see({package})
        if value is str:
            return NotImplemented
        if isinstance(value, ModuleType):
            return str, (value.__name__,)
        if isinstance(value, type):
            is_own = self._is_own(self._modules.get(value.__module__))
            return str, (value.__qualname__,), (value.__bases__, _members(value)) if is_own else None
        if isinstance(value, FunctionType):
            return str, (value.__qualname__,), self._reached_by(value)
        if hasattr(type(value), "cache_info"):
            if self._is_own(self._modules.get(value.__module__)):  # what it has cached cannot be seen, and may change
                raise NotCopyable(f"it uses the cache of {value.__name__}")
            return str, ("cached",), [value.__wrapped__]
        return NotImplemented

    def _reached_by(self, function: FunctionType) -> object:
        code = function.__code__
        home = function.__globals__
        if not self._is_own_file(home.get("__name__", ""), code.co_filename):
            return function_arguments(function) if "<locals>" in code.co_qualname else None
        names = _names_in(code)
        values = {name: home[name] for name in names if name in home}
        self._see({*(set(names) - values.keys()), *map(_package_of, values.values())})  # an import is among the names
        cells = gc.get_referents(*function.__closure__ or ())
        attributes = self._attributes_of([*values.values(), *cells, *map(self._modules.get, names)], names)
        environment = dict(os.environ) if "environ" in names or "getenv" in names else None
        return function_arguments(function), vars(function), values, attributes, environment

    def _attributes_of(self, values: list[object], names: tuple[str, ...]) -> dict[str, dict[str, object]]:
        """Return what has one of the names in the user's modules among the values, and in their own modules."""
        attributes: dict[str, dict[str, object]] = {}
        while values:
            module = values.pop()
            if isinstance(module, ModuleType) and module.__name__ not in attributes and self._is_own(module):
                attributes[module.__name__] = {name: vars(module)[name] for name in names if name in vars(module)}
                values += attributes[module.__name__].values()
        return attributes

    def _see(self, packages: set[str]) -> None:
        self._packages_seen |= packages & _SETS_ALARMS
        if unforkable := packages & _UNFORKABLE:
            raise NotCopyable(f"it uses {min(unforkable)}")

    def _is_own(self, module: ModuleType | None) -> bool:
        if module is None:
            return False
        return module.__name__ == "__main__" or self._is_own_file(module.__name__, vars(module).get("__file__"))

    def _is_own_file(self, module: str, path: str | None) -> bool:
        """Return whether code is the user's. What a library keeps for itself is not followed."""
        package = module.partition(".")[0]
        is_library = not path or path.startswith(_LIBRARY_FOLDERS) or package == "stepfeed"
        return package == self._package or not is_library


class _Pickler(pickle.Pickler):
    """A pickler that asks `reduce` about all but the plainest values."""

    reduce: Callable[[Any], Any]

    def reducer_override(self, value: object) -> Any:
        return self.reduce(value)


class _BoundedSink(io.BytesIO):
    """A stream that refuses to grow large."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST:
            raise NotCopyable(f"it holds more than {_LARGEST >> 20} MiB of data")
        return super().write(data)


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    module = value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__
    return str(module).partition(".")[0]


def _members(kind: type) -> dict[str, Any]:
    """Return a class's methods and its own variables."""
    members = {}
    for name, member in vars(kind).items():
        if function := function_in(member):
            members[name] = function
        elif not (name.startswith(("__", "_abc")) or hasattr(type(member), "__get__") or issubclass(kind, enum.Enum)):
            members[name] = member
    return members


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals, attributes and imports in the code, and in the functions within it."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return tuple(sorted({*code.co_names, *inner, *(name.partition(".")[0] for name in code.co_names)}))
