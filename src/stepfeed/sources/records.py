"""Records, their limits, and the parsing of one in JSON."""

import base64
import codecs
import io
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import msgspec

from stepfeed.errors import BadRecord, brief

Record: TypeAlias = dict[str, Any]
Records: TypeAlias = Iterable[tuple[int, Record | BadRecord]]
"""Each with its line, counted from 0. A bad one takes its place, so that reading goes on."""

MOST_BYTES = 256 << 20
MOST_LEVELS = 100
TOO_LARGE = f"the record is larger than the limit of {MOST_BYTES >> 20} MB. Split it into several."
_TOO_DEEP = f"the record is nested more than {MOST_LEVELS} levels deep, which is the limit. Flatten or remove it."

_decode = msgspec.json.Decoder(dict).decode


def parse_json(data: bytes) -> Record | BadRecord | None:
    """None for a blank line."""
    if len(data) > MOST_BYTES:
        return BadRecord(TOO_LARGE)
    try:
        record: Record | BadRecord | None = _decode(data)
    except (ValueError, RecursionError):
        record = _parse_leniently(data)
    # Where a parser gives up depends on the depth of the stack, so the limit is checked apart.
    nests = isinstance(record, dict) and not {list, dict}.isdisjoint(map(type, record.values()))
    if nests and data.count(b"[") + data.count(b"{") > MOST_LEVELS and _is_too_deep(record):
        return BadRecord(_TOO_DEEP)
    return record


def parse_text(data: bytes) -> Record | BadRecord | None:
    """None for blank text."""
    if len(data) > MOST_BYTES:
        return BadRecord(f'{TOO_LARGE} For a text file, set format="lines" or "paragraphs" on the source.')
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        return not_utf8(error.start)
    return {"text": text} if text and not text.isspace() else None


def image_bytes(image: Any) -> bytes:
    """An image of PIL as a file, without loss."""
    exif, stream = image.getexif(), io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(
        stream, "PNG", compress_level=1, exif=exif
    )
    return stream.getvalue()


def plain_value(value: Any, other: Callable[[Any], Any] = str) -> Any:
    """What stands in JSON for a value that it has no type for. Bytes and images become base64."""
    value = image_bytes(value) if hasattr(value, "getexif") else value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else other(value)


def not_utf8(at: int) -> BadRecord:
    return BadRecord(f"byte {at + 1} of the record is not UTF-8. Save the file as UTF-8.")


def _parse_leniently(data: bytes) -> Record | BadRecord | None:
    """Accepts what Python's own `json.dumps` writes, such as NaN, and words the error for the rest."""
    data = data.removeprefix(codecs.BOM_UTF8).strip().removesuffix(b"\x1a")  # DOS ends a file with Ctrl-Z
    if not data:
        return None
    try:
        record = json.loads(data.decode())
    except UnicodeDecodeError as error:
        return not_utf8(error.start)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        return BadRecord(
            f"invalid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}, near {brief(near)}). "
            "Each record must be one whole JSON object, on one line in JSONL: mend or remove it."
        )
    except RecursionError:
        return BadRecord(_TOO_DEEP)
    except ValueError:
        return BadRecord("the JSON has a number with thousands of digits. Mend or remove the record.")
    if not isinstance(record, dict):
        return BadRecord(f'the record is {type(record).__name__} {data[:40]!r}, not an object such as {{"text": "…"}}.')
    return record


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_LEVELS):
        items = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return False
    return True
