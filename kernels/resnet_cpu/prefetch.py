"""Prefetches a convolution's next group of tiles during its products, which leave memory idle."""

from collections.abc import Callable, Sequence

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.resnet_cpu.groups import ConvSpec, Group
from fastgcil.kernels.resnet_cpu.matmul import sums_per_block
from fastgcil.kernels.simd.language import Array, Value, Variable, integer, target, when


def prefetch_share(
    group: Group, activations: Sequence[Array], product: Value, products: int
) -> Callable[[], None] | None:
    """Prefetch one product's share of the group after this one.

    Args:
        group: The group that is being computed.
        activations: The arrays that the convolution reads and writes.
        product: The number of the product that comes next.
        products: How many products a group has.

    Returns:
        None, once the prefetches are emitted. If the target spreads its prefetches, none is
        emitted yet, and the result is a function that `matmul` must call in its inner loop.
    """
    if target().spreads_prefetches:
        return _spread(group, activations, product, products)
    for array in activations:
        line = array.per_cache_line
        lines = ceil_div(_group_size(group.spec, array), line * products)
        start = _next_group(group, array, product * lines * line)
        for index in range(lines):
            start.prefetch(index * line)
    return None


def _spread(
    group: Group, activations: Sequence[Array], product: Value, products: int
) -> Callable[[], None]:
    """Return a function that prefetches the next few cache lines of a product's share.

    The products take the arrays in turn, so that their inner loop needs only one cursor.
    """
    spec, arrays = group.spec, len(activations)
    shares = [ceil_div(_group_size(spec, array), products // arrays) for array in activations]
    multiply_adds = spec.group_tiles * spec.source[2] * spec.result[2] // target().lanes
    terms = multiply_adds // sums_per_block()
    per_term = ceil_div(max(shares), terms * activations[0].per_cache_line)
    cursor, step = Variable(Value(activations[0].address)), Variable(integer(0))
    for number, (array, share) in enumerate(zip(activations, shares, strict=True)):
        with when(product % arrays > number - 1):
            cursor.value = Value(_next_group(group, array, product // arrays * share).address)
            step.value = integer(ceil_div(share, terms * per_term))

    def prefetch() -> None:
        start = Array(cursor.value.raw, (1,))
        for index in range(per_term):
            start.prefetch(index * step.value)
        cursor.value = Value(start.shifted(per_term * step.value).address)

    return prefetch


def _group_size(spec: ConvSpec, array: Array) -> int:
    """Return how many of an array's elements belong to one group."""
    return spec.group_images * spec.group_tile_rows * (array.strides[0] // spec.tile_rows)


def _next_group(group: Group, array: Array, offset: Value) -> Array:
    """Return an array's memory, starting `offset` elements into the next group's part."""
    tile_rows, last_image = group.spec.tile_rows, group.first_image + group.images - 1
    tile_row = last_image * tile_rows + group.first_tile_row + group.tile_rows
    return array.flat().shifted(tile_row * (array.strides[0] // tile_rows) + offset)
