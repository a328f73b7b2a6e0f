"""Whether an engine's object is still the code that we have tested.

tested.json lists classes. Each has a digest for every function on which we rely: a method, or "module:function" for
one that a method calls. docs/development.md says how to renew them.
"""

import hashlib
import inspect
import json
import pkgutil
from functools import cache
from pathlib import Path
from types import CodeType

FILE = Path(__file__).with_suffix(".json")


@cache
def stored() -> dict[str, dict[str, str]]:
    classes: dict[str, dict[str, str]] = json.loads(FILE.read_bytes())
    return classes


def why_untested(kind: type) -> str | None:
    if (digests := stored().get(f"{kind.__module__}:{kind.__qualname__}")) is None:
        return f"it has not been tested with {kind.__name__}"
    for name, digest in digests.items():
        if digest_of(kind, name) != digest:
            return f"{name if ':' in name else f'{kind.__name__}.{name}'} is not the code that it was tested with"
    return None


def digest_of(kind: type, name: str) -> str | None:
    """Of the source of the code that would run, so that another package's patch changes it too. None if it is gone."""
    try:
        function = pkgutil.resolve_name(name) if ":" in name else getattr(kind, name)
        code = getattr(function, "fget", function).__code__  # a property has its code there
        if Path(code.co_filename).parent == FILE.parent:  # a wrapper of ours
            code = function.__wrapped__.__code__
        return _digest(code)
    except (AttributeError, ImportError, OSError):
        return None


@cache  # every layer asks
def _digest(code: CodeType) -> str:
    return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:12]
