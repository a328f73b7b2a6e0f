"""The `ascend` back end with each launch executed from the real compiler's plan, on CPU tensors."""

import re
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from moe_finalize.backends import selection
from moe_finalize.backends.ascend.backend import BACKEND, AscendBackend, AscendConfig
from moe_finalize.backends.chips import CHIPS
from moe_finalize.plans.cache import forget_plans
from moe_finalize.tools.offline import ascend as offline

from ..stand_ins import extent, watch_launches
from .memory import Memory, View
from .planned_ir import operations_in, parse_function
from .vector_core import VectorCore

CORES = 2  # few, so that small calls go round every buffer
_plans = {}  # the text of each function, by variant: a plan takes a second or two


class PlannedDevice:
    def __init__(self, arch, settings, edit=str):
        """`settings` replace those of the rule's config. `edit` may change the text of each function."""
        self._chip, self._settings, self._edit = CHIPS[arch], settings, edit
        self._tensors = {}
        self.never_executed = None  # the operations that the last launch did not reach

    @contextmanager
    def installed(self, patch):
        rule = BACKEND.default_config
        patch.setattr(selection, "_native", lambda device: "ascend")
        patch.setattr(AscendBackend, "chip", lambda backend, device: self._chip._replace(cores=CORES))
        patch.setattr(AscendBackend, "default_config", lambda backend, *call: rule(*call)._replace(**self._settings))
        patch.setattr(AscendBackend, "load", lambda backend, variant, problem, chip: self._load(variant, problem))
        watch_launches(patch, AscendBackend, self._touching)
        forget_plans()
        try:
            yield self
        finally:
            forget_plans()

    @contextmanager
    def _touching(self, problem, tensors):
        self._tensors = tensors
        yield

    def _load(self, variant, problem):
        if variant not in _plans:
            with tempfile.TemporaryDirectory() as directory:
                offline.build(problem, AscendConfig(*variant.spec.config), self._chip, Path(directory))
                _plans[variant] = offline._functions(Path(directory, f"{variant.kernel_name}.log").read_text())
        texts = _plans[variant]
        called = re.findall(r"func\.call @(\w+)", texts[variant.kernel_name])  # the compiler leaves some others behind
        functions = {name: parse_function(self._edit(texts[name])) for name in (variant.kernel_name, *called)}
        return partial(self._launch, functions, variant.kernel_name)

    def _launch(self, functions, name, programs, layout, tensors, out, values):
        memories, arguments = {}, []
        passed, named_tensors = iter((*values, *layout, programs, 1, 1)), iter(self._tensors.items())
        for parameter in functions[name].parameters.values():
            if "hacc.arg_type" in parameter:  # the runtime's own, which these kernels never use
                arguments.append(None)
            elif pointer := re.match(r"memref<\?x(\w+)", parameter):
                arguments.append(_view_of(*next(named_tensors), next(passed), pointer[1], memories))
            else:
                arguments.append(np.float32(next(passed)) if parameter.startswith("f32") else next(passed))
        assert not list(passed), "the kernel takes fewer arguments than it is given"

        executed = set()
        for index in range(programs):
            core = VectorCore(functions, self._chip, index)
            core.run_kernel(name, arguments)
            executed |= core.executed
            for memory in memories.values():
                memory.pass_to_next_core()
        everything = (operation for function in functions.values() for operation in operations_in(function.body))
        self.never_executed = [str(operation) for operation in everything if operation not in executed]


def _view_of(name, tensor, address, element, memories):
    """Tensors with one storage get one memory, so an output in place can race with its input."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in memories:
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        memories[storage.data_ptr()] = Memory(f"the tensor {name}", data, tensor.element_size())
    start = address - storage.data_ptr()
    return View(memories[storage.data_ptr()], f"the tensor {name}", start, extent(tensor), element)
