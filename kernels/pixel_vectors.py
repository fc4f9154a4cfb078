"""Numba intrinsics that work on vectors of RGB pixels, for the CPU's batch kernels.

LLVM doesn't find these operations in loops over three interleaved channels. They are written with
its generic vectors, so they compile for any CPU. An offset counts an array's own elements from its
start, whatever its shape, and no offset is checked.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64
PIXELS_PER_VECTOR = 16  # As float32, these fill three cache lines.
VALUES_PER_FILTER = 64  # The sums of this many stay in registers over all taps.

_INT32, _FLOAT32 = ir.IntType(32), ir.FloatType()


class _Emitter:
    """Writes the LLVM IR of a call of an intrinsic. An array is named by its argument's index."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder = context, builder
        self._types, self._arguments = signature.args, arguments

    def address(self, array: int, offset: Any) -> Any:
        kind = self._context.make_array(self._types[array])
        data = kind(self._context, self._builder, self._arguments[array]).data
        return self._builder.gep(data, [offset])

    def load(self, array: int, offset: Any, lanes: int) -> Any:
        address = self.address(array, offset)
        pointer = ir.VectorType(address.type.pointee, lanes).as_pointer()
        return self._builder.load(self._builder.bitcast(address, pointer), align=1)

    def load_levels(self, array: int, offset: Any, lanes: int) -> Any:
        """Load unsigned bytes or float32 values, as float32."""
        vector, floats = self.load(array, offset, lanes), ir.VectorType(_FLOAT32, lanes)
        return vector if vector.type == floats else self._builder.uitofp(vector, floats)

    def store(self, vector: Any, array: int, offset: Any, streams: bool = False) -> None:
        """Store a vector. A streaming store bypasses the caches, and must start on a cache line."""
        address = self._builder.bitcast(self.address(array, offset), vector.type.as_pointer())
        store = self._builder.store(vector, address, align=CACHE_LINE if streams else 1)
        if streams:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([_INT32(1)]))

    def shuffle(self, vector: Any, order: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_INT32, len(order)), list(order))
        return self._builder.shuffle_vector(vector, vector, mask)

    def repeat(self, values: Sequence[Any], lanes: int) -> Any:
        """Return a vector that holds these float32 values over and over."""
        vector = ir.VectorType(_FLOAT32, lanes)(ir.Undefined)
        for lane in range(lanes):
            vector = self._builder.insert_element(vector, values[lane % len(values)], _INT32(lane))
        return vector

    def multiply_add(self, left: Any, right: Any, term: Any) -> Any:
        product = self._builder.fmul(left, right, flags=["contract"])
        return self._builder.fadd(product, term, flags=["contract"])


def _mover(pixel_order: range, streams: bool = False) -> Any:
    """Return an intrinsic that copies one vector of pixels, reordered by `pixel_order`."""
    order = [3 * pixel + channel for pixel in pixel_order for channel in range(3)]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, builder, signature, arguments)
        pixels = code.load(2, arguments[3], len(order))
        code.store(code.shuffle(pixels, order), 0, arguments[1], streams)

    def move(_: Any, target: Any, target_offset: Any, source: Any, source_offset: Any) -> Any:
        return types.void(target, int64, source, int64), emit

    return intrinsic(move)


def _blender(pixels: int, streams: bool = False) -> Any:
    """Return an intrinsic that writes `(weight (a - b) + b) scale + shift` for this many pixels.

    `a` and `b` hold bytes, and are read at `offset`. `factors` holds the float32 weight, the three
    channels' scales and their shifts.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, builder, signature, arguments)
        weight, *affine = cgutils.unpack_tuple(builder, arguments[5])
        channels = [cgutils.unpack_tuple(builder, values) for values in affine]
        # LLVM would rebuild one vector of 3 × 16 factors in each iteration, so there are three.
        for first in range(0, 3 * pixels, pixels):
            target, source = (builder.add(x, x.type(first)) for x in (arguments[1], arguments[4]))
            a, b = (code.load_levels(array, source, pixels) for array in (2, 3))
            scale, shift = (code.repeat(x[first % 3 :] + x[: first % 3], pixels) for x in channels)
            mixed = code.multiply_add(code.repeat([weight], pixels), builder.fsub(a, b), b)
            code.store(code.multiply_add(mixed, scale, shift), 0, target, streams)

    def blend(
        _: Any, target: Any, target_offset: Any, a: Any, b: Any, offset: Any, factors: Any
    ) -> Any:
        return types.void(target, int64, a, b, int64, factors), emit

    return intrinsic(blend)


def _filter(lanes: int) -> Any:
    """Return an intrinsic that writes a weighted sum of `taps` vectors of this many values.

    The vectors lie `step` apart in `source`. `offsets` has an offset into each of the three arrays.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = _Emitter(context, builder, signature, arguments)
        target, source, weights = cgutils.unpack_tuple(builder, arguments[3])
        total = cgutils.alloca_once_value(builder, ir.VectorType(_FLOAT32, lanes)([0.0] * lanes))
        with cgutils.for_range(builder, arguments[4]) as tap:
            offset = builder.add(source, builder.mul(tap.index, arguments[5]))
            weight = builder.load(code.address(2, builder.add(weights, tap.index)))
            terms = code.load_levels(1, offset, lanes), code.repeat([weight], lanes)
            builder.store(code.multiply_add(*terms, builder.load(total)), total)
        code.store(builder.load(total), 0, target)

    def weighted_sum(
        _: Any, target: Any, source: Any, weights: Any, offsets: Any, taps: Any, step: Any
    ) -> Any:
        return types.void(target, source, weights, types.UniTuple(int64, 3), int64, int64), emit

    return intrinsic(weighted_sum)


copy_pixels = _mover(range(PIXELS_PER_VECTOR))
copy_streaming = _mover(range(PIXELS_PER_VECTOR), streams=True)
mirror_pixels = _mover(range(PIXELS_PER_VECTOR - 1, -1, -1))
blend_pixel = _blender(1)
blend_pixels = _blender(PIXELS_PER_VECTOR)
blend_streaming = _blender(PIXELS_PER_VECTOR, streams=True)
filter_pixel = _filter(4)  # The fourth value is of no use, and the next pixel overwrites it.
filter_value = _filter(1)
filter_values = _filter(VALUES_PER_FILTER)


@intrinsic
def finish_streaming(_: Any) -> Any:
    """Make this thread's streaming stores visible to the other threads."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of `array[offset]`. This never faults, whatever the address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _Emitter(context, builder, signature, arguments).address(0, arguments[1])
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        # The three flags ask for a read, into the L1 cache, of data and not of instructions.
        builder.call(prefetch, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, int64), emit
