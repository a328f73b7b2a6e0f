"""Writes the digests of the installed vLLM and FlashInfer into plugins/tested.json. docs/development.md says when."""

import inspect
import json
import pkgutil
from pathlib import Path

from moe_finalize.plugins import tested

from . import vllm_stand_ins  # noqa: F401

# isort: split
from . import flashinfer_stand_ins  # noqa: F401


def engines_digest(kind, name):
    """That of a stand-in or of a decorator would say nothing about the engine."""
    function = pkgutil.resolve_name(name) if ":" in name else getattr(kind, name)
    function = getattr(function, "fget", function)
    assert not hasattr(function, "__wrapped__"), f"{name} of {kind.__name__} is a wrapper"
    assert Path(inspect.getfile(function)).parent != Path(__file__).parent, f"{name} of {kind.__name__} is a stand-in"
    return tested.digest_of(kind, name)


def current_digests():
    return tested.stored() | {
        path: {name: engines_digest(pkgutil.resolve_name(path), name) for name in names}
        for path, names in tested.stored().items()
        if not path.startswith("sglang.")  # SGLang's stand-ins hide vLLM, so sglang_digests.py renews those
    }


if __name__ == "__main__":
    tested.FILE.write_text(json.dumps(current_digests(), indent=1) + "\n", encoding="utf-8")
