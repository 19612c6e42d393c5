"""The names of a model's tensors, which differ between its checkpoint, its text-only class and its multimodal class."""

import re
from collections.abc import Container

_TOWER = re.compile(r"(?:^|\.)(?:visual|connector|\w*(?:vision|audio|multi_modal|projector)\w*)\.")


def find_name(name: str, known: Container[str]) -> str | None:
    """Return the tensor's name among the `known` names, which may have another prefix."""
    first, _, rest = name.partition(".")
    spellings = (name, f"{first}.language_model.{rest}", f"language_model.{name}", rest)
    return next((spelling for spelling in spellings if spelling in known), None)


def is_in_tower(name: str) -> bool:
    """Return whether the tensor belongs to a part that reads images or sound, and so has no effect on plain text."""
    return _TOWER.search(name) is not None
