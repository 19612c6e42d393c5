"""Checks answers to GSM8K."""

import re
from decimal import Decimal

_NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def final_number(text):
    """The last one that is marked as the answer, or else the last of all."""
    found = re.findall(rf"(?:####|\\boxed\{{)\s*\$?({_NUMBER})", text) or re.findall(_NUMBER, text)
    return Decimal(found[-1].replace(",", "")) if found else None


def reward(record, episode):
    return float(final_number(episode.text) == final_number(record["answer"]))
