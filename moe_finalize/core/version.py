"""Our version, here so that any layer can name it, and the comparison of other libraries' versions."""

import re

__version__ = "0.2.0"


def release_of(version: str) -> tuple[int, ...]:
    """Its first two numbers, so that a development build counts as its release."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
