"""Checks of arguments. Each gives the value back, or raises `ConfigError`."""

import numbers
import re
from collections.abc import Collection

from stepfeed.errors import ConfigError, brief, suggest

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def check_int(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be a whole number, not {brief(value)}.")
    if minimum is not None and int(value) < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def check_fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ConfigError(f"{name} must be a number from 0 to below 1, not {brief(value)}.")
    return float(value)


def check_amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise ConfigError(f"{name} must be a number that is not negative, not {brief(value)}.")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}.")
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} cannot be {brief(value)}. {suggest(value, choices)}")
    return value


def check_size(name: str, value: object) -> int:
    if not (found := _SIZE.fullmatch(str(int(value)) if type(value) is float else str(value).strip())):
        raise ConfigError(f'{name} must be a number of bytes, or a size such as "20GB", not {brief(value)}.')
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
