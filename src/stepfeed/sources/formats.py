"""Tells a file's format from its first bytes, since names mislead."""

import codecs

from stepfeed.errors import DataError
from stepfeed.sources.files import File
from stepfeed.sources.json_array import JsonArray
from stepfeed.sources.jsonl import JsonLines
from stepfeed.sources.records import Reader

_UNREADABLE = {
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ", b"PK\x03\x04"): "is compressed. Decompress it first.",
    (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"): "is Parquet or Arrow, which cannot be read. Export it as JSONL.",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16. Save it as UTF-8.",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def reader_for(file: File) -> Reader:
    with file.open() as stream:
        head = stream.read(4096)
    for signatures, reason in _UNREADABLE.items():
        if head.startswith(signatures):
            raise DataError(f"the file {reason}", file.path)
    is_array = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    return JsonArray(file) if is_array else JsonLines(file)
