"""What the fake GPU and the fake NPU share: CPU tensors that pass for a device's."""

from functools import partial

import torch

from moe_finalize.plans import cached_plan


def give_tensors_a_device_index(patch):
    """It is 0 unless the tensor has a `device_index`."""

    def device_of(tensor):
        return torch.device("meta") if tensor.is_meta else torch.device("cpu", getattr(tensor, "device_index", 0))

    patch.setattr(torch.Tensor, "device", property(device_of))
    real_matcher = cached_plan.matcher

    def matcher(examples, *patterns):  # torch's guards look past the property
        matches, device = real_matcher(examples, *patterns), examples[0].device
        return lambda *tensors: matches(*tensors) and tensors[0].device == device

    patch.setattr(cached_plan, "matcher", matcher)


def extent(tensor):
    """In elements, from the first to the last: tighter than its storage."""
    return tensor.numel() and 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))


def watch_launches(patch, backend_type, around):
    """Each launch runs inside `around(problem, tensors)`, which is given the tensors by name, with `out`."""
    real_prepare = backend_type.prepare

    def prepare(backend, problem):
        kernel = real_prepare(backend, problem)

        def launch(real_launch, tensors, out, values):
            with around(problem, dict(zip(problem.matrices, tensors, strict=False)) | {"out": out}):
                real_launch(tensors, out, values)

        return lambda *batch: partial(launch, kernel(*batch))

    patch.setattr(backend_type, "prepare", prepare)
