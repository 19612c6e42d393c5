"""What every file format offers, and the parsing of one JSON record."""

import codecs
import json
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import msgspec

from stepfeed.errors import BadRecord, brief

Record: TypeAlias = dict[str, Any]


class Reader(Protocol):
    def records(self, start: int, stop: int) -> Iterator[tuple[int, Record]]:
        """The records that begin within these bytes, each with its line counted from 0 there."""

    def lines_before(self, start: int) -> int:
        """How many lines begin before this byte."""


_decode = msgspec.json.Decoder(dict).decode


def parse_record(data: bytes, line: int) -> Record | None:
    """None for a blank line."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return _parse_leniently(data, line)


def _parse_leniently(data: bytes, line: int) -> Record | None:
    """Accepts what Python's own `json.dumps` writes, such as NaN, and words the error for the rest."""
    data = data.removeprefix(codecs.BOM_UTF8).strip()
    if not data:
        return None
    try:
        record = json.loads(data.decode())
    except UnicodeDecodeError as error:
        raise BadRecord(f"byte {error.start + 1} of the record is not UTF-8. Save the file as UTF-8.", line) from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise BadRecord(
            f"invalid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}, near {brief(near)}). "
            "Each record must be one whole JSON object, on one line in JSONL: mend or remove it.",
            line,
        ) from None
    except (ValueError, RecursionError):
        raise BadRecord("the JSON is nested too deeply, or has a huge number. Mend or remove it.", line) from None
    if not isinstance(record, dict):
        raise BadRecord(f'the record is {brief(record)}, not a JSON object such as {{"text": "…"}}.', line)
    return record
