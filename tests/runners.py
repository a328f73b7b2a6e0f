"""A back end with its device. Tests build calls on the CPU; a runner moves them, layout and all."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map

from moe_finalize import moe_finalize_routing, moe_sum
from moe_finalize.tuning.workload import map_tensors

from . import oracle


@dataclass(frozen=True)
class Runner:
    backend: str
    device: str = "cpu"
    compiles: bool = False  # each new variant costs about a second, so tests try fewer
    fixture: str | None = None  # sets up what stands in for the device

    def move(self, call):
        """Tensors that share memory on the CPU still do."""
        storages = {}

        def move(value):
            if value.device.type == torch.device(self.device).type:
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).to(self.device)
            moved = storages[storage.data_ptr()].untyped_storage()
            empty = torch.empty(0, dtype=value.dtype, device=self.device)
            return empty.set_(moved, value.storage_offset(), value.shape, value.stride())

        return map_tensors(move, call)

    def __call__(self, **call):
        function = moe_sum if "x" in call else moe_finalize_routing
        return tree_map(torch.Tensor.cpu, function(**self.move(call), backend=self.backend))

    def sigmoid(self, gate):
        """This back end's own: of ones, with nothing to add."""
        ones = torch.ones(len(gate), 1)
        return self(x=torch.zeros(len(gate), 1, 1), x1=ones, x1_gate=gate)

    def factor_of(self, gate):
        """Only its last bits come from this back end, which sees a plain fp32 copy of the gate."""
        plain = torch.tensor(gate.flatten().tolist(), dtype=torch.float32)
        factor = self.sigmoid(plain).flatten()
        torch.testing.assert_close(factor.double(), plain.double().sigmoid(), rtol=0, atol=2.0**-21, equal_nan=True)
        return factor

    def check(self, call):
        """Run into a NaN-filled output between canaries, and compare with the oracle."""
        # Only the sigmoid may differ between back ends.
        gate = {"x1_gate": None, "x1_factor": self.factor_of(call["x1_gate"])} if "x1_gate" in call else {}
        wanted = oracle.expected(**call | gate)
        guarded = torch.full((wanted.numel() + 128,), 7.0, dtype=wanted.dtype, device=self.device)
        out = guarded[64:-64].view(wanted.shape).fill_(float("nan"))
        oracle.assert_same(self(**call, out=out), wanted)
        assert (guarded[:64] == 7).all()
        assert (guarded[-64:] == 7).all()
