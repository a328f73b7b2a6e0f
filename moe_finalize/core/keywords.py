"""A call from the keywords of `moe_finalize_routing`, for all that takes them and is in no hurry."""

from collections.abc import Mapping
from typing import Any

from ..kernels.operands import OPTIONS
from .arguments import VENDOR_OPTIONS, VENDOR_TENSORS, Arguments, Call, flatten, is_integer, pack
from .errors import invalid
from .problem import Scenario
from .torch_internals import awaited

_POSITIONAL = (*VENDOR_TENSORS[:-1], "drop_pad_mode")


def arguments_of(*args: Any, **kwargs: Any) -> Arguments:
    return pack(*call_of(*args, **kwargs))


def call_of(*args: object, **kwargs: object) -> Call:
    """(N, K, H) rows with no index and no mode mean `moe_sum`."""
    named = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
    if len(named) != len(args) + len(kwargs):
        raise TypeError(f"got an argument twice, or more than {len(_POSITIONAL)} by position")
    tensors = tuple(awaited(named.pop(name, None)) for name in VENDOR_TENSORS)
    mode, *options = (named.pop(name, OPTIONS[name].default) for name in VENDOR_OPTIONS)
    if tensors[1] is None and mode is None and getattr(tensors[0], "ndim", None) == 3:
        mode = Scenario.TOKEN_ORDER
    return tensors, (mode, *options), {name: awaited(value) for name, value in flatten(named).items()}


def with_config(call: Call, config: object) -> Call:
    if config is None:
        return call
    if not isinstance(config, Mapping) or not all(type(each) is bool or is_integer(each) for each in config.values()):
        raise invalid("config", "a dict of whole numbers and bools", repr(config))
    settings = tuple((name, each if type(each) is bool else int(each)) for name, each in config.items())
    return call[0], call[1], {**call[2], "config": settings}
