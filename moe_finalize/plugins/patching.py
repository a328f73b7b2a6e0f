"""Replaces an engine's functions as the engine imports them, so that a plugin itself imports none of its modules."""

import sys
from collections.abc import Callable
from functools import reduce, wraps
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def after_import(module: str, callback: Callable[[ModuleType], object]) -> None:
    """The callback runs at once if the module is already loaded."""
    import wrapt  # not at the top: the engines load a plugin even when its switch is off

    wrapt.register_post_import_hook(callback, module)


def replace(target: str, make: Callable[[Function], Function], on_missing: Callable[[], None]) -> None:
    """Puts `make(function)` in the place of the function at "module:name" or "module:Class.name".

    A function that the module defines is also replaced wherever it has been imported. One that the module has only
    imported is replaced for that module alone.
    """
    module_name, _, path = target.partition(":")
    *owners, name = path.split(".")

    def apply(module: ModuleType) -> None:
        try:
            owner = reduce(getattr, owners, module)
            original = getattr(owner, name)
        except AttributeError:
            on_missing()
            return
        replacement = make(original)
        setattr(owner, name, replacement)
        if not owners and getattr(original, "__module__", None) == module_name:
            _replace_copies(original, replacement)

    after_import(module_name, apply)


def followed_by(action: Callable[[], None], original: Function) -> Function:
    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    return function


def _replace_copies(original: Function, replacement: Function) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):  # isinstance and getattr would both wake a lazy module
            names = object.__getattribute__(module, "__dict__")
            names.update({alias: replacement for alias, value in list(names.items()) if value is original})
