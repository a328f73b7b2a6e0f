"""Whether our result is the engine's, within rounding."""

import torch
from torch import Tensor

from ..core.arguments import Result, tensors_in
from .merges import NextNorm, add_tail

LEAST_STEP = 2**-16  # in fp32, the order of a sum and an approximate rsqrt are worth many steps


def engines_tail(merged: Tensor, shared: Tensor | None, scale: float, norm: NextNorm | None = None) -> Result:
    """What a merge with this tail must give, from the engine's own merge and norm."""
    total = add_tail(merged.float(), shared, scale)
    return total if norm is None else norm.in_the_engine(total.to(merged.dtype))


def why_different(ours: Result, theirs: Result, *rounded_to: torch.dtype) -> str | None:
    """`rounded_to` has the dtypes that either side may have rounded to. It waits for the device."""
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=True)
    return next(filter(None, (_difference(*pair, rounded_to) for pair in pairs)), None)


def _difference(ours: Tensor, theirs: Tensor, rounded_to: tuple[torch.dtype, ...]) -> str | None:
    if ours.shape != theirs.shape:
        return f"the engine's result has the shape {tuple(theirs.shape)}, and ours {tuple(ours.shape)}"
    step = max(LEAST_STEP, *(torch.finfo(dtype).eps for dtype in rounded_to))
    theirs = theirs.float().cpu()
    error = ours.float().cpu() - theirs
    # The first finds one wrong element, and the second a small error in all. NaN and all zeros pass neither.
    if error.abs().max() < 4 * step * theirs.abs().max() and error.norm() < 2 * step * theirs.norm():
        return None
    return f"our result is off the engine's by {error.norm() / theirs.norm():.1%}"
