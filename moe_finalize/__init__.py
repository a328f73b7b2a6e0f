"""The last step of a mixture-of-experts layer, in one kernel launch."""

try:
    import torch  # noqa: F401
except RuntimeError as error:
    if "torch_npu" not in str(error):
        raise
    raise ImportError(
        "torch could not load torch_npu, which needs CANN: install the CANN toolkit and source its set_env.sh. "
        "To work without an NPU, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
    ) from error

from .api import check_indices, moe_finalize_routing, moe_finalize_routing_v1, moe_sum, plan, warmup
from .core.arguments import ExpertNorm, GateLogit, NormedTotal, OutputNorm, SpecialExperts
from .core.errors import MoeFinalizeError
from .core.problem import Mode
from .core.routing import Routing, route
from .core.version import __version__ as __version__
from .runtime.plan import Plan
from .tuning.tune import tune
from .tuning.workload import Workload

__all__ = [
    "ExpertNorm",
    "GateLogit",
    "Mode",
    "MoeFinalizeError",
    "NormedTotal",
    "OutputNorm",
    "Plan",
    "Routing",
    "SpecialExperts",
    "Workload",
    "check_indices",
    "moe_finalize_routing",
    "moe_finalize_routing_v1",
    "moe_sum",
    "plan",
    "route",
    "tune",
    "warmup",
]
