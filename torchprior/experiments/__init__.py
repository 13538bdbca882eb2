"""The command line and its example models. This package uses only the library's public names."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The command line prints it as one line."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."
