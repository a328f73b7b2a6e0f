"""One vector core, which executes the planned IR in program order. It refuses an operation that it does not know."""

import re
from collections import Counter
from functools import partial

import numpy as np

from .arithmetic import PURE_OPERATIONS, require_nearest_rounding
from .memory import View, buffer_at, dense_strides, new_unified_buffer
from .pipes import LOAD, SCALAR, STORE, VECTOR, Pipes
from .planned_ir import bracketed_lists

_WITHOUT_EFFECT = ("annotation.mark", "hivm.hir.set_mask_norm", "hivm.hir.set_ctrl", "return")


class VectorCore:
    def __init__(self, functions, chip, index):
        self.executed = set()
        self._functions = functions
        self._unified_buffer = new_unified_buffer(chip.ub_bytes)
        # For the 950 the compiler puts no barrier between two vector functions.
        self._pipes = Pipes(in_order=(SCALAR, VECTOR) if chip.has_vector_registers else (SCALAR,))
        self._values = {}  # of the function that is running, by name
        self._loop = None  # the innermost
        self._trips = Counter()  # of each loop since the kernel began: they choose among a transfer's buffers
        self._vector_function = None  # the instruction that all of its accesses belong to
        self._handlers = PURE_OPERATIONS | dict.fromkeys(_WITHOUT_EFFECT, lambda *arguments: None)
        self._handlers |= {
            "func.call": self._call_vector_function,
            "hivm.hir.get_block_idx": lambda operation: index,
            "hivm.hir.multi_buffer_counter": lambda operation: self._trips[self._loop],
            "hivm.hir.pointer_cast": self._place_buffer,
            "hivm.hir.pipe_barrier": lambda operation: self._pipes.barrier(*_pipes_named(operation)),
            "hivm.hir.set_flag": lambda *arguments: self._pipes.set_flag(*_flag(*arguments)),
            "hivm.hir.wait_flag": lambda *arguments: self._pipes.wait_flag(*_flag(*arguments)),
            "hivm.hir.load": partial(self._move, LOAD),
            "hivm.hir.store": partial(self._move, STORE),
            "hivm.hir.copy": partial(self._move, VECTOR),
            "hivm.hir.vcast": partial(self._move, VECTOR),
            "hivm.hir.vbrc": partial(self._move, VECTOR),
            "hivm.hir.vadd": partial(self._combine, np.add),
            "hivm.hir.vmul": partial(self._combine, np.multiply),
            "hivm.hir.vdiv": partial(self._combine, np.divide),
            "hivm.hir.vreduce": self._reduce,
            "memref.reinterpret_cast": self._reinterpret,
            "memref.subview": self._subview,
            "memref.collapse_shape": _reshape,
            "memref.expand_shape": _reshape,
            "memref.load": self._load_scalar,
            "memref.store": self._store_scalar,
            "vector.transfer_read": self._read_register,
            "vector.transfer_write": self._write_register,
        }

    def run_kernel(self, name, arguments):
        with np.errstate(all="ignore"):
            self._run_function(name, arguments)
        self._pipes.finish()

    def _run_function(self, name, arguments):
        function, callers_values = self._functions[name], self._values
        self._values = dict(zip(function.parameters, arguments, strict=True))
        self._run_block(function.body)
        self._values = callers_values

    def _run_block(self, block):
        """What it yields."""
        for operation in block:
            self.executed.add(operation)
            if operation.name == "scf.for":
                self._run_loop(operation)
                continue
            operands = [self._values[name] for name in operation.operands]
            if operation.name == "scf.yield":
                return operands
            if operation.name not in self._handlers:
                raise NotImplementedError(str(operation))
            try:
                result = self._handlers[operation.name](operation, *operands)
            except Exception as error:
                error.args = (f"{error}\n  in {operation}",)
                raise
            if operation.results:
                (name,) = operation.results
                self._values[name] = result
        return []

    def _run_loop(self, loop):
        counter, bounds, carried = loop.operands[0], loop.operands[1:4], loop.operands[4:]
        state = [self._values[name] for name in carried[1::2]]
        outer, self._loop = self._loop, loop
        for self._values[counter] in range(*(self._values[name] for name in bounds)):
            self._values.update(zip(carried[::2], state, strict=True))
            state = self._run_block(loop.body)
            self._trips[loop] += 1
        self._loop = outer
        self._values.update(zip(loop.results, state, strict=True))

    def _place_buffer(self, operation, *addresses):
        address = addresses[self._trips[self._loop] % len(addresses)]
        return buffer_at(self._unified_buffer, address, *operation.result_type)

    def _integer_lists(self, operation):
        return [tuple(self._values.get(entry, entry) for entry in each) for each in bracketed_lists(operation.text)]

    def _reinterpret(self, operation, view, *_):
        (offset,), shape, strides = self._integer_lists(operation)
        return view._replace(offset=offset, shape=shape, strides=strides)

    def _subview(self, operation, view, *_):
        corner, shape, steps = self._integer_lists(operation)
        axes = [(size, stride * step) for size, stride, step in zip(shape, view.strides, steps, strict=True)]
        while len(axes) > len(operation.result_type.shape):
            axes.remove(next(axis for axis in axes if axis[0] == 1))
        shape, strides = (tuple(axis[part] for axis in axes) for part in range(2))
        return view._replace(offset=view.offset_of(corner), shape=shape, strides=strides)

    def _load_scalar(self, operation, view, *indices):
        value = view.read(view.offset_of(indices), self._pipes.issue(SCALAR))
        return int(value) if view.element.startswith("i") else value

    def _store_scalar(self, operation, value, view, *indices):
        view.write(view.offset_of(indices), value, self._pipes.issue(SCALAR))

    def _compute(self, pipe, function, sources, target, scratch=()):
        """One instruction over whole views. A source may be a scalar."""
        for view in (*sources, target):
            if isinstance(view, View) and view.memory is self._unified_buffer:
                view.check_alignment()
        instruction = self._pipes.issue(pipe)
        values = [each.read(each.positions(), instruction) if isinstance(each, View) else each for each in sources]
        for view in scratch:
            view.write(view.positions(), np.nan, instruction)
        target.write(target.positions(), function(*values), instruction)

    def _move(self, pipe, operation, source, target):
        require_nearest_rounding(operation)
        self._compute(pipe, np.asarray, [source], target)

    def _combine(self, function, operation, left, right, target, *scratch):
        self._compute(VECTOR, function, [left, right], target, scratch)

    def _reduce(self, operation, source, target, *scratch):
        axis = int(re.fullmatch(r"<sum> .* reduce_dims = \[(\d)\]", operation.text)[1])
        self._compute(VECTOR, partial(np.sum, axis=axis, keepdims=True), [source], target, scratch)

    def _call_vector_function(self, operation, *arguments):
        self._vector_function = self._pipes.issue(VECTOR)
        self._run_function(re.match(r"@(\w+)", operation.text)[1], arguments)
        self._vector_function = None

    def _read_register(self, operation, view, *rest):
        indices, (padding, *mask) = rest[: len(view.shape)], rest[len(view.shape) :]
        register = np.full(operation.result_type.shape, padding)
        lanes, positions = _lanes(operation, view, indices, register.size, *mask)
        register.flat[lanes] = view.read(positions, self._vector_function)
        return register

    def _write_register(self, operation, register, view, *rest):
        indices, mask = rest[: len(view.shape)], rest[len(view.shape) :]
        lanes, positions = _lanes(operation, view, indices, register.size, *mask)
        view.write(positions, register.ravel()[lanes], self._vector_function)


def _pipes_named(operation):
    return re.findall(r"<PIPE_(\w+)>", operation.text)


def _flag(operation, event=None):
    return *_pipes_named(operation), int(re.search(r"EVENT_ID(\d+)", operation.text)[1]) if event is None else event


def _reshape(operation, view):
    shape, step = operation.result_type.shape, view.strides[-1] if view.strides else 1
    reshaped = view._replace(shape=shape, strides=dense_strides(shape, step))
    if not np.array_equal(reshaped.positions().ravel(), view.positions().ravel()):
        raise NotImplementedError("a new shape for unevenly spaced elements")
    return reshaped


def _lanes(operation, view, indices, count, mask=None):
    """The lanes of a register that take part, and their positions along the view's last axis."""
    repeats_one_element = not view.shape or "-> (0)>" in operation.text
    if "permutation_map" in operation.text and not repeats_one_element:
        raise NotImplementedError("a permuted register")
    lanes = np.arange(count) if mask is None else np.flatnonzero(mask)
    return lanes, view.offset_of(indices) + lanes * (0 if repeats_one_element else view.strides[-1])
