"""Prints for people. Every text is made printable here, so that a record or a file name cannot drive the terminal."""

import os
import shutil
import sys
import textwrap

from stepfeed.errors import printable

BOLD, FAINT, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"


def say(text: str = "", style: str = "", lead: str = "", follow: str | None = None) -> None:
    """`lead` goes before the first line. With `follow`, a long text is wrapped, and that goes before the others."""
    text, lead, on_terminal = printable(text), printable(lead), sys.stdout.isatty()
    lines = [text]
    if follow is not None and on_terminal:
        width = max(shutil.get_terminal_size().columns - len(lead) - 1, 20)
        lines = textwrap.wrap(text, width, drop_whitespace=False, break_on_hyphens=False) or lines
    colours = style and not os.environ.get("NO_COLOR") and (on_terminal or os.environ.get("FORCE_COLOR"))
    for number, line in enumerate(lines):
        print(f"{follow if number else lead}" + (f"\x1b[{style}m{line}\x1b[0m" if colours else line))
