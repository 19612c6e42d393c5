"""Maps a file without keeping it open.

Before Python 3.13, `mmap.mmap` holds a descriptor per map, and a window's chunks would pass the usual limit of 1,024.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

from stepfeed.documents import Array

_SMALL = 32 << 10  # cheaper to read than to map
_MOST_MAPS = 40_000  # a process has some 65,000, and malloc needs its share
_maps: "weakref.WeakSet[_Map]" = weakref.WeakSet()

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_FAILED = ctypes.c_void_p(-1).value


class _Map:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # threads may still read at exit
        _maps.add(self)


def map_file(path: str | os.PathLike[str]) -> Array:
    """The file's bytes, read-only. The map lives as long as any view of it."""
    with open(path, "rb", buffering=0) as stream:
        size = os.fstat(stream.fileno()).st_size
        if size > _SMALL and len(_maps) < _MOST_MAPS:
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0)
            if address != _FAILED:
                return np.asarray(_Map(address, size))
        return np.frombuffer(stream.read(), np.uint8)


def is_whole(data: Array) -> bool:
    """Whether a map's file still reaches to its last page. Reading it would end in SIGBUS, so the kernel tries it."""
    ends = os.pipe()
    try:
        os.write(ends[1], data[-1:].data)
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)
    return True
