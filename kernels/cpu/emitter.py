"""The LLVM instructions for vectors of 64 floats, and for their conversions.

LLVM maps a vector to the registers that the machine has. No operation here carries a fast-math flag, so none is fused
or reordered. A dtype is a number at run time: its branch is always predicted, and one compiled kernel serves all calls.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from llvmlite import binding, ir
from numba.core import cgutils

from ..operands import FLOATS, INDICES

binding.initialize_native_asmparser()  # for the two instructions that are written out below

LANES = 64
CACHE_LINE = 64  # bytes
# bf16 with the even lanes before the odd ones, which halves the cost of widening. Other dtypes need `paired`.
PAIRS = "pairs of bfloat16"
# A dtype's number is its place here, and 0 is for an absent tensor.
DTYPES = (None, *FLOATS, PAIRS, "float64", *INDICES)

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
STORED = {"float16": I16, "bfloat16": I16, "float32": F32, "float64": ir.DoubleType(), "int32": I32, "int64": I64}
IN_MEMORY = {name: ir.VectorType(STORED[name], LANES) for name in FLOATS} | {PAIRS: ir.VectorType(I32, LANES // 2)}


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """Writes the instructions of one primitive. The conversions take a number or a vector."""

    def __init__(self, block: ir.Block, machine: tuple[str, str, str]) -> None:
        super().__init__(block)
        self._machine, (triple, _, features) = machine, machine
        # Without the instructions, LLVM would call a library that the process may not have, and crash.
        self._has_fp16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        self._has_bf16 = "+avx512bf16" in features and "+avx512dq" in features

    def read(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: ir.Value, value: ir.Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def spread(self, value: ir.Value) -> ir.Value:
        if value.type == VECTOR:
            return value
        first = self.insert_element(VECTOR(ir.Undefined), value, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, LANES)(None))

    def lanes(self, first: ir.Value, second: ir.Value, places: Sequence[int]) -> ir.Value:
        """These lanes of the two vectors, counted end to end."""
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(places))(list(places)))

    def halves(self, value: ir.Value) -> list[ir.Value]:
        half = value.type.count // 2
        return [self.lanes(value, value, range(start, start + half)) for start in (0, half)]

    def by_dtype(self, dtype: ir.Value, names: Iterable[str], emit: Callable[[str], ir.Value | None]) -> ir.Value:
        """A branch for each name. The last takes every other dtype."""
        first, *others = names
        if not others:
            return emit(first)
        with self.if_else(self.icmp_signed("==", dtype, dtype.type(DTYPES.index(first)))) as (then, otherwise):
            with then:
                matched = emit(first), self.block
            with otherwise:
                unmatched = self.by_dtype(dtype, others, emit), self.block
        if matched[0] is None:
            return None
        result = self.phi(matched[0].type)
        result.add_incoming(*matched)
        result.add_incoming(*unmatched)
        return result

    def widen(self, stored: ir.Value, name: str) -> ir.Value:
        ints, floats = _like(stored, I32), _like(stored, F32)
        if name == PAIRS:
            stored = self.bitcast(stored, IN_MEMORY[PAIRS])
            even, odd = self.shl(stored, stored.type(16)), self.and_(stored, stored.type(-(2**16)))
            return self.bitcast(self.lanes(even, odd, range(LANES)), floats)
        if name == "bfloat16":
            return self.bitcast(self.shl(self.zext(stored, ints), ints(16)), floats)
        if name != "float16":
            return self.fptrunc(stored, floats)  # nothing, for fp32
        if self._has_fp16:
            return self.fpext(self.bitcast(stored, _like(stored, ir.HalfType())), floats)
        bits = self.zext(stored, ints)
        size = self.and_(bits, ints(0x7FFF))
        bias = self.select(self.icmp_signed("<", size, ints(0x7C00)), ints(112 << 23), ints(224 << 23))
        subnormal = self.bitcast(self.fmul(self.sitofp(size, floats), floats(2.0**-24)), ints)
        wide = self.select(
            self.icmp_signed("<", size, ints(0x400)), subnormal, self.add(self.shl(size, ints(13)), bias)
        )
        return self.bitcast(self.or_(wide, self.shl(self.xor(bits, size), ints(16))), floats)

    def narrow(self, value: ir.Value, name: str) -> ir.Value:
        """To nearest even."""
        ints, shorts = _like(value, I32), _like(value, I16)
        if name == "float32":
            return value
        if name == "float16" and self._has_fp16:
            return self.bitcast(self.fptrunc(value, _like(value, ir.HalfType())), shorts)
        bits = self.bitcast(value, ints)
        if name == PAIRS:
            return self._narrow_pairs_on_x86(value) if self._has_bf16 else self._narrow_pairs(value)
        if name != "float16":
            rounded = self._without_low_bits(bits, 16)
        else:
            size = self.and_(bits, ints(0x7FFFFFFF))
            normal = self._without_low_bits(self.sub(size, ints(112 << 23)), 13)
            normal = self.select(self.icmp_signed("<", normal, ints(0x7C00)), normal, ints(0x7C00))
            # The last place of 0.5 is that of fp16's subnormals, so the addition rounds.
            subnormal = self.bitcast(self.fadd(self.bitcast(size, value.type), value.type(0.5)), ints)
            rounded = self.select(self.icmp_signed("<", size, ints(113 << 23)), subnormal, normal)
            rounded = self.or_(rounded, self.lshr(self.xor(bits, size), ints(16)))
        return self.trunc(self.select(self.fcmp_unordered("uno", value, value), ints(0x7FFF), rounded), shorts)

    def _narrow_pairs_on_x86(self, value: ir.Value) -> ir.Value:
        """It saves a tenth of a bare sum's time. It would flush subnormals and keep a NaN's payload, so not those."""
        parts = [self.lanes(value, value, range(start, start + 16)) for start in range(0, LANES, 16)]
        kind = ir.FunctionType(ir.VectorType(ir.IntType(1), 16), [parts[0].type])
        masks = [self.asm(kind, "vfpclassps $$0xa1, $1, $0", "=k,v", [part], False) for part in parts]
        kind = ir.FunctionType(ir.VectorType(I16, 32), [parts[0].type] * 2)
        odd_and_even = (parts[2], parts[0]), (parts[3], parts[1])
        halves = [self.asm(kind, "vcvtne2ps2bf16 $2, $1, $0", "=v,v,v", pair, False) for pair in odd_and_even]
        quick = self.lanes(
            halves[0], halves[1], [lane // 32 * 32 + lane % 32 // 2 + lane % 2 * 16 for lane in range(LANES)]
        )
        is_special, start = self.icmp_unsigned("!=", self.bitcast(reduce(self.or_, masks), I16), I16(0)), self.block
        with self.if_then(is_special, likely=False):
            exact = self._narrow_pairs(value), self.block
        result = self.phi(quick.type)
        result.add_incoming(quick, start)
        result.add_incoming(*exact)
        return result

    def _narrow_pairs(self, value: ir.Value) -> ir.Value:
        """On 16-bit halves: 10 instructions, not 14. The value must come from arithmetic, so that a NaN is quiet."""
        even, odd = self.halves(self.bitcast(value, _like(value, I32)))
        ints, shorts = even.type, ir.VectorType(I16, LANES)
        high = self.bitcast(self.or_(self.lshr(even, ints(16)), self.and_(odd, ints(-(2**16)))), shorts)
        low = self.bitcast(self.or_(self.and_(even, ints(0xFFFF)), self.shl(odd, ints(16))), shorts)
        goes_up = self.icmp_unsigned(">", self.or_(low, self.and_(high, shorts(1))), shorts(-(2**15)))
        is_nan = self.icmp_signed(">", self.and_(high, shorts(0x7FFF)), shorts(0x7F80))
        return self.select(is_nan, shorts(0x7FFF), self.add(high, self.zext(goes_up, shorts)))

    def _without_low_bits(self, bits: ir.Value, count: int) -> ir.Value:
        ints = bits.type
        is_odd = self.and_(self.lshr(bits, ints(count)), ints(1))
        return self.lshr(self.add(self.add(bits, ints(2 ** (count - 1) - 1)), is_odd), ints(count))

    def spare_vector(self) -> ir.Value:
        """The address of room for one on the stack."""
        return self.ptrtoint(cgutils.alloca_once(self, VECTOR), I64)

    def out_of_line(self, emit: Callable[..., ir.Value | None], result: ir.Type, *integers: ir.Value) -> ir.Value:
        """Call a function with those instructions. That keeps the loops around it small, and quick to compile."""
        kind = ir.FunctionType(result, [I64] * len(integers))
        function = cgutils.get_or_insert_function(self.module, kind, emit.__name__)
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            body = Emitter(function.append_basic_block(), self._machine)
            value = emit(body, *function.args)
            if value is None:
                body.ret_void()
            else:
                body.ret(value)
        return self.call(function, integers)

    def copy_lanes(self, target: ir.Value, source: ir.Value, step: ir.Value, size: ir.Value, count: ir.Value) -> None:
        """`count` items of `size` bytes, which lie `step` bytes apart in the source."""
        with self.if_then(self.icmp_signed("==", step, size)):
            pointers = (self.inttoptr(address, I8.as_pointer()) for address in (target, source))
            cgutils.raw_memcpy(self, *pointers, count, size)
            self.ret_void()
        for kind in (I16, I32):
            has_size = self.icmp_signed("==", size, I64(kind.width // 8))
            with self.if_then(has_size), cgutils.for_range(self, count) as loop:
                item = self.read(self.add(source, self.mul(loop.index, step)), kind)
                self.write(self.add(target, self.mul(loop.index, size)), item)

    def read_lanes(
        self, address: ir.Value, dtype: ir.Value, step: ir.Value, size: ir.Value, count: ir.Value
    ) -> ir.Value:
        """The next of `count` items that lie `step` bytes apart, in fp32. Lanes past the last are zero."""
        is_whole = self.icmp_signed(">=", count, I64(LANES))
        is_direct, spare = self.and_(is_whole, self.icmp_signed("==", step, size)), self.spare_vector()
        with self.if_then(self.not_(is_direct), likely=False):
            self.write(spare, VECTOR(None))
            count = self.select(is_whole, I64(LANES), count)
            self.out_of_line(Emitter.copy_lanes, ir.VoidType(), spare, address, step, size, count)
        source = self.select(is_direct, address, spare)
        return self.by_dtype(dtype, FLOATS, lambda name: self.widen(self.read(source, IN_MEMORY[name]), name))


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element
