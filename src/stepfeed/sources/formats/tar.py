"""WebDataset shards: in a tar file, neighbours whose names agree up to the first dot are one record."""

import functools
import io
import itertools
import os
import tarfile
from collections.abc import Iterator
from typing import Any

from stepfeed.errors import BadRecord, DataError, brief
from stepfeed.sources.decoding import Content
from stepfeed.sources.formats.reader import Piece, Reader
from stepfeed.sources.listing import IMAGE_SUFFIXES
from stepfeed.sources.records import MOST_BYTES, TOO_LARGE, Record, Records, not_utf8, parse_json

_BLOCK = 512
_OTHER_IMAGES = (".jfif", ".jpe", ".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm", ".svg")  # read, or refused by name
_Sample = tuple[str, dict[str, bytes | None]]


class Member(bytes):
    """Bytes that can be read again from `start` in the shard."""

    start: int


class Tar(Reader):
    def __init__(self, content: Content) -> None:
        super().__init__(content.file)
        self._content = content._replace(encoding=None, returns=False)
        self.compressed = bool(content.decompressor)

    def pieces(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        held, taken, line = list[_Sample](), 0, 0
        for key, members in itertools.groupby(self._members(), lambda member: member[0]):
            held.append((key, {suffix: data for _, suffix, data in members}))
            taken += sum(_BLOCK + len(data or b"") for data in held[-1][1].values())
            if taken >= size:
                yield Piece(taken, functools.partial(_records, held, line))
                held, taken, line = [], 0, line + len(held)
        if held:
            yield Piece(taken, functools.partial(_records, held, line))

    def _members(self) -> Iterator[tuple[str, str, bytes | None]]:
        """None stands for the bytes of one that is too large, or a link."""
        stream = _Forward(self._content.open())
        try:
            with tarfile.TarFile(fileobj=stream) as archive:  # type: ignore[arg-type]
                while (info := archive.next()) is not None:
                    archive.members.clear()  # type: ignore[attr-defined]
                    folder, _, name = info.name.rpartition("/")
                    stem, dot, suffix = name.partition(".")
                    if (info.isreg() or info.islnk() or info.issym()) and stem and dot:
                        yield f"{folder}/{stem}".lstrip("/"), suffix.lower(), self._data(stream, info)
            # tarfile takes a damaged or missing header for the end.
            if stream.last != bytes(_BLOCK):
                raise tarfile.ReadError("its end marker is missing")
        except tarfile.TarError as error:
            raise DataError(f"the tar file is truncated or damaged ({error}). Copy it again.", self.file.path) from None

    def _data(self, stream: "_Forward", info: tarfile.TarInfo) -> bytes | None:
        if info.size > MOST_BYTES or not info.isreg():
            return None
        stream.seek(info.offset_data)
        if len(data := stream.read(info.size)) != info.size:
            raise tarfile.ReadError(f"it ends inside {brief(info.name)}")
        if not self.compressed:
            data = Member(data)
            data.start = info.offset_data
        return data


class _Forward:
    """Lets tarfile seek in a stream, which it only does forwards."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self._at, self.last = stream, 0, b""

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        while self._at < offset and self.read(min(offset - self._at, 1 << 20)):
            pass

    def read(self, size: int) -> bytes:
        self.last = self._stream.read(min(size, MOST_BYTES))
        self._at += len(self.last)
        return self.last


def _records(samples: list[_Sample], first: int) -> Records:
    for line, sample in enumerate(samples, first):
        try:
            yield line, _record(*sample)
        except BadRecord as bad:
            yield line, BadRecord(f"in {brief(sample[0])}, {bad.reason}")


def _record(key: str, members: dict[str, bytes | None]) -> Record:
    """A JSON member gives fields, a text member `text`, and the images come in the order of the shard."""
    record: dict[str, Any] = {"__key__": key}
    images = {}
    for suffix, data in members.items():
        if data is None:
            raise BadRecord(
                f"a member is a link, for which tar has --dereference and --hard-dereference; or {TOO_LARGE}"
            )
        if f".{suffix}".endswith((*IMAGE_SUFFIXES, *_OTHER_IMAGES)):
            images[suffix] = images[f"{key.rpartition('/')[2].lower()}.{suffix}"] = data
        elif suffix == "json":
            if isinstance(fields := parse_json(data), BadRecord):
                raise fields
            record = (fields or {}) | record
        elif suffix.rpartition(".")[2] in ("txt", "text", "cls"):
            try:
                record[{"txt": "text"}.get(suffix, suffix.removesuffix(".txt"))] = data.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise not_utf8(error.start) from None
    if own := [images[suffix] for suffix in members if suffix in images]:
        named = next(filter(None, [record.pop("images", None), record.pop("image", None)]), None)
        if isinstance(named, list) and len(own) > 1 and all(isinstance(name, str) for name in named):
            if not set(names := [name.rpartition("/")[2].lower() for name in named]) <= set(images):
                raise BadRecord(
                    f"the images {brief(named)} are not its members, so their order is unknown. Name those."
                )
            own = [images[name] for name in names]
        record |= {"image": own[0]} if len(own) == 1 else {"images": own}
    return record
