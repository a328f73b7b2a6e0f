"""The one reader of NVIDIA machine code: how often a warp waits for memory, and what it runs in between.

Everything here is a static count. docs/tuning.md explains the chief ones.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

State = TypeVar("State")

# cuobjdump prints an instruction's low 64 bits beside it, and its high 64 bits on the next line.
_INSTRUCTION = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);.*\n\s+/\* 0x([0-9a-f]{16}) \*/", re.MULTILINE
)
_NOTE = re.compile(r"\s[&?]\S+")  # some releases spell out the scheduling bits
_FUSED = re.compile(r"U?(FH?|H|D)FMA")
_ZERO_PRODUCT = re.compile(r"-RZ[.\w]*, RZ")  # ptxas also writes a move as 0 * 0 + c
_BARRIERS = 6


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: str
    stall_cycles: int
    sets: int  # the barrier that holds until its result has arrived; 7 is none
    waits: int  # a bit for each barrier that it waits for


class Counts(NamedTuple):
    registers: int
    spilled_bytes: int
    fused_multiply_adds: int
    trips_to_memory: int
    stall_cycles: int
    instructions: int
    instructions_with_all_dropped: int
    # These need the call and the chip too: see throughput.py.
    blocks_per_sm: int | None = None
    bytes_in_flight_per_sm: int | None = None
    issue_time_over_memory_time: float | None = None


def count(listing: str, function: str = "") -> Counts:
    """Read `cuobjdump -res-usage -sass`, for the one function whose name holds `function`. A loop counts once."""
    resources = re.search(rf"Function \S*{function}\S*:\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    code = instructions(listing, function)
    if not code or not resources:
        raise RuntimeError("this Triton's cuobjdump cannot decode the chip's machine code")
    registers, stack, local = map(int, resources.groups())
    return Counts(
        registers,
        stack + local,
        sum(bool(_FUSED.match(step.opcode)) and not _ZERO_PRODUCT.search(step.operands) for step in code),
        trips(code),
        _walk(code, 0, lambda total, step: total + step.stall_cycles, max),
        _walk(code, 0, lambda total, step: total + 1, max),
        _walk(code, 0, lambda total, step: total + 1, min),
    )


def instructions(listing: str, function: str = "") -> list[Instruction]:
    parts = [part for part in listing.split("Function : ")[1:] if function in part.split()[0]]
    return [
        Instruction(
            int(address, 16),
            bool(guard),
            opcode,
            _NOTE.sub("", operands),
            control & 15,
            control >> 5 & 7,
            control >> 11 & 63,
        )
        for address, guard, opcode, operands, high in _INSTRUCTION.findall(parts[0] if len(parts) == 1 else "")
        for control in [int(high, 16) >> 41]
    ]


def trips(code: list[Instruction]) -> int:
    """The longest chain of loads in which each is issued only after the one before it has been waited for."""

    def after(state: tuple[int, ...], step: Instruction) -> tuple[int, ...]:
        # The trips that are over, then for each barrier the trip whose loads it guards.
        over, *guarded = state
        over = max([over, *(trip for barrier, trip in enumerate(guarded) if step.waits >> barrier & 1)])
        # A load without a barrier is waited for through that of a later one, since loads return in order.
        if step.opcode.startswith("LDG") and step.sets < _BARRIERS:
            guarded[step.sets] = over + 1
        return over, *guarded

    nothing_yet: tuple[int, ...] = (0,) * (1 + _BARRIERS)
    return max(_walk(code, nothing_yet, after, lambda a, b: tuple(map(max, a, b))))


def most_bytes_in_flight(code: list[Instruction]) -> int:
    """The most that a thread has asked for in its widest loads, which are the rows', and not yet waited for."""
    widest = max(_bytes_of(step) for step in code if step.opcode.startswith("LDG"))
    most, pending = 0, list[Instruction]()
    for step in code:
        # Loads return in order, so the wait for one is over for all before it.
        awaited = [i for i, load in enumerate(pending) if load.sets < _BARRIERS and step.waits >> load.sets & 1]
        del pending[: max(awaited, default=-1) + 1]
        if step.opcode.startswith("LDG"):
            pending.append(step)
            most = max(most, widest * [*map(_bytes_of, pending)].count(widest))
    return most


def _bytes_of(load: Instruction) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128|256)\b", load.opcode)
    return int(bits[1]) // 8 if bits else 4


def executed(code: list[Instruction], turns: int, counts: Callable[[Instruction], bool]) -> int:
    """How many of the instructions that count are on the longest path, if a loop that loads has so many turns."""
    jumps = [(int(step.operands.split()[-1], 16), step.address) for step in code if step.opcode.startswith("BRA")]
    loads = [step.address for step in code if step.opcode.startswith("LDG")]
    last_store = max(step.address for step in code if step.opcode.startswith("STG"))
    loops = [(start, end) for start, end in jumps if end < last_store and any(start <= load <= end for load in loads)]

    def after(total: int, step: Instruction) -> int:
        return total + counts(step) * (turns if any(start <= step.address <= end for start, end in loops) else 1)

    return _walk(code, 0, after, max)


def _walk(
    code: list[Instruction],
    start: State,
    after: Callable[[State, Instruction], State],
    join: Callable[[State, State], State],
) -> State:
    """Carry a state along every path from the entry to the last store, joining the states where paths meet."""
    position = {step.address: i for i, step in enumerate(code)}

    def successors(i: int) -> Iterator[int]:
        step = code[i]
        if step.opcode.startswith(("BRA", "CALL")):  # on sm_80, a call that never returns may end a loop
            yield position[int(step.operands.split()[-1], 16)]
        if step.guarded or "," in step.operands or not step.opcode.startswith(("BRA", "EXIT", "RET")):
            yield i + 1

    # ptxas puts rare blocks after the end, so the order of addresses will not do. This is reverse postorder.
    order, seen, stack = [], {0}, [(0, successors(0))]
    while stack:
        following = next((j for j in stack[-1][1] if j not in seen), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, successors(following)))

    states, at_stores = {0: start}, []
    for i in reversed(order):
        state = after(states[i], code[i])
        if code[i].opcode.startswith("STG"):
            at_stores.append(state)
        for j in successors(i):
            states[j] = join(states[j], state) if j in states else state
    if not at_stores:
        raise RuntimeError("no path through this machine code reaches a store")
    return at_stores[-1]
