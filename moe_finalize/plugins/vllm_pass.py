"""The pass that joins our layer's operator and the `fused_add_rms_norm` after it, where that saves a launch.

vLLM compiles a graph for each range of batch sizes. Nothing here depends on the range, so a token's bits do not.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass

from .merges import WIDEST_NORMED_ROW, LeftToEngine
from .report import NORM, Report
from .takeover import has_kernel
from .vllm_layer import revision

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default)


class NormPass(InductorPass):  # type: ignore[misc]
    def __init__(self, report: Report) -> None:
        self._report = report

    def __call__(self, graph: fx.Graph) -> None:
        for norm in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.default):
            *reshapes, source = _way_back(_arguments(norm)[0])
            if source.target is torch.ops.vllm.moe_finalize_layer.default:  # and not an all-reduce
                try:
                    _fuse(source, reshapes, norm)
                except LeftToEngine as reason:
                    self._report.left(NORM, reason)

    def uuid(self) -> str:
        return revision()


def _fuse(layer: fx.Node, reshapes: list[fx.Node], norm: fx.Node) -> None:
    """It raises before it changes the graph."""
    x, residual, gain, eps, *variance_size = _arguments(norm)
    rows, (weight, offset) = layer.meta["val"], _weight_and_offset(gain)
    obstacles = {
        "something else reads the layer's sum": any(len(node.users) > 1 for node in (layer, *reshapes)),
        "Inductor joins it to a quantiser or to other arithmetic": any(map(_feeds_arithmetic, _normed_rows(norm))),
        f"its rows are wider than {WIDEST_NORMED_ROW}": rows.shape[-1] > WIDEST_NORMED_ROW,
        "it takes the variance of a part of the row": any(size is not None for size in variance_size),
        "its rows are not of the layer's form": not all(_is_like(node.meta["val"], rows) for node in (x, residual)),
        "its weight or its residual would need a launch": residual > layer or not _is_stored(weight),
        f"there is no kernel for {rows.device}": not has_kernel(rows),
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        raise LeftToEngine(reason)

    graph, arguments = layer.graph, (*layer.args, residual, weight, eps, offset)
    with graph.inserting_before(layer):
        fused = graph.call_function(torch.ops.vllm.moe_finalize_layer_and_norm.default, arguments)
    fused.meta["val"] = norm.meta["val"]
    fused.meta["eager_input_vals"] = fx.map_arg(arguments, lambda node: node.meta["val"]), {}  # their strides are kept
    norm.replace_all_uses_with(fused)
    for node in (norm, *reshapes, layer):  # vLLM's clean-up removes a `weight + 1` that nothing reads
        graph.erase_node(node)


def _arguments(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def _way_back(node: fx.Node) -> Iterator[fx.Node]:
    """Each reshape that has led to the node, and then their source."""
    yield node
    if node.target in _RESHAPES:
        yield from _way_back(_arguments(node)[0])


def _weight_and_offset(gain: fx.Node | None) -> tuple[fx.Node | None, float]:
    """A Gemma norm has `weight.float() + 1`. An add in a narrower dtype rounds, and ours does not."""
    if gain is not None and gain.target is aten.alias.default:  # `weight.data`
        gain = _arguments(gain)[0]
    if gain is None or gain.target is not aten.add.Tensor or gain.kwargs or gain.meta["val"].dtype != torch.float32:
        return gain, 0.0
    weight, offset = _arguments(gain)
    if not isinstance(offset, int | float):
        return gain, 0.0
    if weight.target is torch.ops.prims.convert_element_type.default:
        weight = _arguments(weight)[0]
    return weight, float(offset)


def _is_stored(weight: fx.Node | None) -> bool:
    return weight is None or weight.op == "placeholder"


def _is_like(tensor: torch.Tensor, rows: torch.Tensor) -> bool:
    return tensor.ndim == rows.ndim == 2 and tensor.shape[1] == rows.shape[1] and tensor.dtype == rows.dtype


def _normed_rows(norm: fx.Node) -> list[fx.Node]:
    return [user for user in norm.users if user.target is operator.getitem and user.args[1] == 0]


def _feeds_arithmetic(node: fx.Node) -> bool:
    """Whether Inductor would need a kernel for what reads the node, even without the norm."""
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target in _RESHAPES:
            feeds = _feeds_arithmetic(user)
        elif torch.Tag.pointwise in getattr(user.target, "tags", ()):
            feeds = not _starts_a_product(user)
        else:
            feeds = getattr(user.target, "namespace", None) == "vllm_ir"
        if feeds:
            return True
    return False


def _starts_a_product(node: fx.Node) -> bool:
    """For one token only, Inductor writes a GEMM as a cast, one multiplication and a sum."""
    if node.target is aten.mul.Tensor:
        return all(user.target is aten.sum.dim_IntList for user in node.users)
    is_cast = node.target is torch.ops.prims.convert_element_type.default and node.meta["val"].dtype == torch.float32
    return (is_cast or node.target is aten.unsqueeze.default) and all(map(_starts_a_product, node.users))
