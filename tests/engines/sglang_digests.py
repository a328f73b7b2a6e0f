"""Writes the digests of the installed SGLang into plugins/tested.json. docs/development.md says when."""

import json
import pkgutil

from moe_finalize.plugins import tested

from . import sglang_stand_ins  # noqa: F401


def current_digests():
    return {
        path: {name: tested.digest_of(pkgutil.resolve_name(path), name) for name in names}
        for path, names in tested.stored().items()
        if path.startswith("sglang.")
    }


if __name__ == "__main__":
    tested.FILE.write_text(json.dumps(tested.stored() | current_digests(), indent=1) + "\n", encoding="utf-8")
