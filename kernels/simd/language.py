"""The values, arrays and loops that a kernel is written in.

A kernel is a Python function that runs once, when it is compiled. Each operation on a `Value` or
an `Array` then emits LLVM IR, and all other Python is gone by the time the kernel runs. So `range`
and `if` unroll and specialise the code, while `loop` and `when` are its loops and branches.
Vectors are LLVM's generic ones, and only the two bf16 operations name an instruction set.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.simd.target import Target

CACHE_LINE = 64

INT64, INT32 = ir.IntType(64), ir.IntType(32)
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()
BF16 = ir.IntType(16)  # An array of these converts from and to float32 as it is used.
BF16_PAIR = INT32  # Two bf16 values that `multiply_add` takes together.


@dataclass
class Trace:
    """The kernel that is being compiled."""

    builder: Any
    target: Target
    workspace: Any  # The address of the memory that belongs to the calling thread.
    workspace_bytes: int = 0


TRACE: ContextVar[Trace] = ContextVar("trace")


def _builder() -> Any:
    return TRACE.get().builder


def target() -> Target:
    """Return the CPU that the kernel is being compiled for."""
    return TRACE.get().target


def _vector_of(element: Any) -> Any:
    return ir.VectorType(element, target().lanes)


def _element_of(kind: Any) -> Any:
    return getattr(kind, "element", kind)


def _size_of(element: Any) -> int:
    return int({FLOAT32: 4, FLOAT64: 8}.get(element) or element.width // 8)


def _raw(value: "Value | float", kind: Any = INT64) -> Any:
    """Return the IR of a value. A Python number becomes a constant of this kind."""
    if isinstance(value, Value):
        return value.raw
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [_raw(value, kind.element)] * kind.count)
    return ir.Constant(kind, value if isinstance(kind, ir.IntType) else float(value))


def _call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(_builder().module, signature, name)
    return _builder().call(function, arguments)


def _shuffle(first: Any, second: Any, order: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(INT32, len(order)), [INT32(lane) for lane in order])
    return _builder().shuffle_vector(first, second, mask)


class Value:
    """An integer, a condition or a vector that exists when the kernel runs."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self._factors: tuple[Any, ...] = ()  # Those of a product of vectors.

    def _arithmetic(self, name: str, left: "Value | float", right: "Value | float") -> "Value":
        operands = _raw(left, self.raw.type), _raw(right, self.raw.type)
        if isinstance(_element_of(self.raw.type), ir.IntType):
            return Value(getattr(_builder(), name)(*operands, flags=["nsw"]))
        result = Value(getattr(_builder(), f"f{name}")(*operands, flags=["nsz"]))
        result._factors = operands if name == "mul" else ()
        return result

    def _compare(self, symbol: str, other: "Value | float") -> "Value":
        is_integer = isinstance(_element_of(self.raw.type), ir.IntType)
        compare = _builder().icmp_signed if is_integer else _builder().fcmp_ordered
        return Value(compare(symbol, self.raw, _raw(other, self.raw.type)))

    def __add__(self, other: "Value | float") -> "Value":
        """If either side is a product, the two become one fused multiply-add."""
        for product, term in ((other, self), (self, other)):
            if isinstance(product, Value) and product._factors:
                return self._intrinsic("fmuladd", *product._factors, _raw(term, self.raw.type))
        return self._arithmetic("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value) and other._factors:
            first, second = other._factors
            return self._intrinsic("fmuladd", _builder().fneg(first), second, self.raw)
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._arithmetic("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._arithmetic("div", other, self)

    def __floordiv__(self, other: int) -> "Value":
        """Divide an integer that is not negative."""
        return Value(_builder().udiv(self.raw, INT64(other)))

    def __mod__(self, other: int) -> "Value":
        return Value(_builder().urem(self.raw, INT64(other)))

    def __lt__(self, other: "Value | float") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare(">", other)

    def __and__(self, other: "Value") -> "Value":
        return Value(_builder().and_(self.raw, other.raw))

    def __invert__(self) -> "Value":
        return Value(_builder().not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("A value is unknown while its kernel compiles. Use `when` or `where`.")

    def to(self, element: Any) -> "Value":
        """Convert to a vector of float32 or float64. An integer fills every lane."""
        if self.raw.type == INT64:
            return _broadcast(_builder().sitofp(self.raw, element))
        convert = _builder().fpext if element == FLOAT64 else _builder().fptrunc
        return Value(convert(self.raw, _vector_of(element)))

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt", self.raw)

    def _intrinsic(self, name: str, *operands: Any) -> "Value":
        kind = self.raw.type
        return Value(
            _call(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *operands)
        )


Index = Value | int


def _broadcast(scalar: Any) -> Value:
    vector = _builder().insert_element(_vector_of(scalar.type)(ir.Undefined), scalar, INT32(0))
    return Value(_shuffle(vector, vector, [0] * target().lanes))


def integer(value: Index) -> Value:
    return Value(_raw(value))


def zeros(element: Any = FLOAT32) -> Value:
    return Value(_raw(0, _vector_of(element)))


def lane_indices(first: Index) -> Value:
    """Return a vector of the integers from `first` on."""
    steps = ir.Constant(_vector_of(INT64), [INT64(lane) for lane in range(target().lanes)])
    return _broadcast(_raw(first)) + Value(steps)


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    kind = next((x.raw.type for x in (chosen, otherwise) if isinstance(x, Value)), INT64)
    return Value(_builder().select(condition.raw, _raw(chosen, kind), _raw(otherwise, kind)))


def minimum(first: Index, second: Index) -> Value:
    return where(integer(first) < second, first, second)


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    """Add `left * right` to `total`. Pairs of bf16 add both of their products."""
    if left.raw.type.element != BF16_PAIR:
        return left * right + total
    operands = total.raw, left.raw, right.raw
    return Value(_call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, *operands))


def pair_up(first: Value, second: Value) -> Value:
    """Make each lane a pair of bf16, out of two vectors of float32 or of bf16."""
    lanes = target().lanes
    order = [lane + half * lanes for lane in range(lanes) for half in (0, 1)]
    both = _shuffle(_round_to_bf16(first.raw), _round_to_bf16(second.raw), order)
    return Value(_builder().bitcast(both, _vector_of(BF16_PAIR)))


def _round_to_bf16(vector: Any) -> Any:
    if vector.type.element == BF16:
        return vector
    return _call("llvm.x86.avx512bf16.cvtneps2bf16.512", _vector_of(BF16), vector)


class Variable:
    """A value that changes from one iteration of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._address = cgutils.alloca_once_value(_builder(), initial.raw)

    @property
    def value(self) -> Value:
        return Value(_builder().load(self._address))

    @value.setter
    def value(self, value: Value) -> None:
        _builder().store(value.raw, self._address)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """Emit a loop into the kernel. Python goes through its body once."""
    builder, module = _builder(), _builder().module
    body, end = builder.append_basic_block("loop"), builder.append_basic_block("end")
    index = Variable(integer(start))
    builder.cbranch((index.value < stop).raw, body, end)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    repeat = builder.cbranch((index.value < stop).raw, body, end)
    # Kernels unroll what they need to. LLVM's own unrolling would only lengthen the compilation.
    # It reads a loop's options from a metadata node whose first operand is that node itself.
    options = ir.MDValue(module, [], name=str(len(module.metadata)))
    options.operands = options, module.add_metadata(["llvm.loop.unroll.disable"])
    repeat.set_metadata("llvm.loop", options)
    builder.position_at_end(end)


def when(condition: Value) -> AbstractContextManager[object]:
    """Emit a block that runs only if the condition holds."""
    block: AbstractContextManager[object] = _builder().if_then(condition.raw)
    return block


@dataclass(frozen=True)
class Array:
    """Memory with fixed strides. Indexing reads or writes a vector along the last axis."""

    address: Any
    strides: tuple[int, ...]

    @property
    def element(self) -> Any:
        return self.address.type.pointee

    def at(self, *indices: Index) -> "Array":
        """Return the array that is left when the first axes are fixed."""
        return replace(self.shifted(*indices), strides=self.strides[len(indices) :])

    def shifted(self, *indices: Index) -> "Array":
        """Return the array with the same axes that starts at these indices."""
        address = self.address
        for index, stride in zip(indices, self.strides, strict=False):
            address = _builder().gep(address, [_raw(index * stride)])
        return replace(self, address=address)

    def flat(self) -> "Array":
        """Return the same memory with one axis."""
        return replace(self, strides=(1,))

    def transposed(self) -> "Array":
        return replace(self, strides=self.strides[::-1])

    def pairs(self) -> "Array":
        """View neighbouring bf16 values as pairs. Float32 stays as it is."""
        if self.element != BF16:
            return self
        address = _builder().bitcast(self.address, BF16_PAIR.as_pointer())
        return Array(address, (*(stride // 2 for stride in self.strides[:-1]), 1))

    def broadcast(self, *indices: Index) -> Value:
        """Load one element into every lane."""
        return _broadcast(_builder().load(self.shifted(*indices).address))

    def load(self, *indices: Index, mask: Value | None = None) -> Value:
        """Load a vector as it is stored. Lanes outside the mask are zero, and are not read."""
        builder, kind, start = _builder(), _vector_of(self.element), self.shifted(*indices)
        if self.strides[-1] != 1:
            vector = kind(ir.Undefined)
            for lane, address in enumerate(start._lane_addresses()):
                vector = builder.insert_element(vector, builder.load(address), INT32(lane))
            return Value(vector)
        address, size = builder.bitcast(start.address, kind.as_pointer()), _size_of(self.element)
        if mask is None:
            return Value(builder.load(address, align=size))
        name = f"llvm.masked.load.v{kind.count}{self.element.intrinsic_name}.p0"
        return Value(_call(name, kind, address, INT32(size), mask.raw, _raw(0, kind)))

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Value:
        return widen(self.load(*indices if isinstance(indices, tuple) else (indices,)))

    def __setitem__(self, indices: Index | tuple[Index, ...], value: Value) -> None:
        builder, start = (
            _builder(),
            self.shifted(*indices if isinstance(indices, tuple) else (indices,)),
        )
        vector = _round_to_bf16(value.raw) if self.element == BF16 else value.raw
        if self.strides[-1] != 1:
            for lane, address in enumerate(start._lane_addresses()):
                builder.store(builder.extract_element(vector, INT32(lane)), address)
        else:
            address = builder.bitcast(start.address, _vector_of(self.element).as_pointer())
            builder.store(vector, address, align=_size_of(self.element))

    def _lane_addresses(self) -> list[Any]:
        return [
            self.flat().shifted(lane * self.strides[-1]).address for lane in range(target().lanes)
        ]

    def copy_from(self, source: "Array", count: int) -> None:
        """Copy this many contiguous elements."""
        cgutils.raw_memcpy(
            _builder(), self.address, source.address, INT64(count), _size_of(self.element)
        )

    def clear(self, count: int) -> None:
        """Set this many contiguous elements to zero."""
        cgutils.memset(_builder(), self.address, INT64(count * _size_of(self.element)), 0)

    @property
    def per_cache_line(self) -> int:
        return CACHE_LINE // _size_of(self.element)

    def prefetch(self, *indices: Index) -> None:
        """Ask for an element's cache line. This is safe at any address."""
        address = _builder().bitcast(self.shifted(*indices).address, cgutils.voidptr_t)
        _call("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


def widen(value: Value) -> Value:
    """Convert a vector of bf16 to float32. Any other stays as it is."""
    if value.raw.type.element != BF16:
        return value
    words = _builder().zext(value.raw, _vector_of(INT32))
    return Value(
        _builder().bitcast(_builder().shl(words, _raw(16, words.type)), _vector_of(FLOAT32))
    )


def workspace(element: Any, *shape: int) -> Array:
    """Return an array in the calling thread's own memory, with undefined contents.

    The planes of its last two axes lie an odd number of cache lines apart, so that equal indices
    of neighbouring planes fall into different cache sets.
    """
    trace, size = TRACE.get(), _size_of(element)
    plane = (ceil_div(shape[-2] * shape[-1] * size, CACHE_LINE) | 1) * CACHE_LINE // size
    outer = [math.prod(shape[axis + 1 : -2]) * plane for axis in range(len(shape) - 2)]
    address = trace.builder.add(trace.workspace, INT64(trace.workspace_bytes))
    trace.workspace_bytes += math.prod(shape[:-2]) * plane * size
    return Array(trace.builder.inttoptr(address, element.as_pointer()), (*outer, shape[-1], 1))
