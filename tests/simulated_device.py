"""Graphs and events for CPU tensors, so that the device timer runs. Each PyTorch operator takes a made-up 1 µs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_finalize.tuning import timing

GRAPH_LAUNCH = 7.0  # µs


class SimulatedDevice:
    """Stands in for `torch.cuda`. Captured work runs once, during the capture, and a replay only moves the clock."""

    def __init__(self):
        self.now, self.graphs, self.history = 0.0, [], []
        self._on_side_stream = False
        self.synchronize = self.empty_cache = self.Stream = lambda: None
        self.device, self.memory_stats = nullcontext, dict

    def install(self, patch, *modules):
        """`modules` have imported `has_graphs` by name."""
        patch.setattr(torch, "get_device_module", lambda device: self)
        patch.setattr(timing, "FLUSH_BYTES", 64)
        patch.setattr(timing, "MAX_COPIES", 2)
        for module in (timing, *modules):
            patch.setattr(module, "has_graphs", lambda device: True)
        return self

    @contextmanager
    def stream(self, stream):
        self._on_side_stream = True
        yield
        self._on_side_stream = False

    def CUDAGraph(self):
        graph, operators = SimpleNamespace(), Operators()

        def capture_begin(capture_error_mode):
            assert self._on_side_stream, "CUDA cannot capture the default stream"
            operators.__enter__()

        def capture_end():
            operators.__exit__(None, None, None)
            self.graphs.append(operators.names)

        def replay():
            self.now += GRAPH_LAUNCH + len(operators.names)
            self.history.append("replay")

        graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay
        return graph

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: setattr(event, "reached", event.at))

        def record():
            event.at = self.now
            self.history.append("event")

        event.record, event.elapsed_time = record, lambda end: (end.reached - event.at) / 1e3
        return event


class Operators(TorchDispatchMode):
    def __init__(self, names=None):
        super().__init__()
        self.names = [] if names is None else names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})
