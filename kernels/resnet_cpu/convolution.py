"""A Winograd convolution of some images, with the filters' gradient if it runs backward.

A group's rows are first transformed along their width. Then, for one column of points at a time,
they are transformed along their height, multiplied by the filters and transformed back along their
height. At last they are transformed back along their width and written. Channels are the vector
lanes throughout, and only the operands of the products are ever rounded to bf16.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.resnet_cpu.activations import Read, Reader, Writer
from fastgcil.kernels.resnet_cpu.groups import ConvSpec, Group
from fastgcil.kernels.resnet_cpu.matmul import ROWS_PER_ROUND, as_element, matmul, terms_per_element
from fastgcil.kernels.resnet_cpu.prefetch import prefetch_share
from fastgcil.kernels.simd.language import (
    FLOAT32,
    Array,
    Index,
    Value,
    Variable,
    loop,
    minimum,
    target,
    when,
    where,
    workspace,
    zeros,
)


class Convolution:
    """The workspace and the stages of one task's convolution.

    Args:
        spec: The layer and the direction.
        filters: As `transform_filters` writes them. Their type is that of the products.
        activations: The arrays that the task reads and writes, to be prefetched.
    """

    def __init__(self, spec: ConvSpec, filters: Array, activations: Sequence[Array | None]) -> None:
        self.spec, self.algorithm, self.filters = spec, spec.algorithm, filters.pairs()
        self.activations = [array for array in activations if array is not None]
        self.terms = terms_per_element(filters)
        algorithm, points = spec.algorithm, spec.algorithm.points
        depth, width = spec.source[2], spec.result[2]
        tiles = ceil_div(spec.group_tiles, ROWS_PER_ROUND) * ROWS_PER_ROUND
        rows = (spec.group_tile_rows - 1) * algorithm.step + algorithm.window
        # These two are transformed along the width alone. Their first axis is the column of points.
        self.source_rows = workspace(
            FLOAT32, points, spec.group_images, rows, spec.tile_columns, depth
        )
        self.result_rows = workspace(FLOAT32, points, algorithm.outputs, tiles, width)
        # The rest hold one column of points. Their first axis is the row of points.
        self.source_points = workspace(filters.element, points, tiles, depth)
        self.result_points = workspace(FLOAT32, points, tiles, width)
        if spec.backward:
            # The filters' gradient is a sum over tiles, so in bf16 its operands pair up tiles.
            self.input_terms = workspace(self.filters.element, points, tiles // self.terms, width)
            self.source_terms = self.source_points
            if self.terms == 2:
                self.source_terms = workspace(self.filters.element, points, tiles // 2, depth)
            self.grad_filters = workspace(FLOAT32, points, points, depth, width)

    def run(
        self, first: Value, end: Value, source: Reader, result: Writer, inputs: Reader | None = None
    ) -> None:
        """Convolve the images from `first` to `end`. Going backward, `inputs` reads the layer's."""
        for group in self.spec.groups(first, end):
            self._read_source(group, source)
            if inputs:
                self._read_inputs(group, inputs)
            for column in loop(0, self.algorithm.points):
                self._transform_source(group, column)
                if inputs:
                    self._transform_inputs(group, column)
                self._multiply(group, column, group.first_image - first + group.first_tile_row > 0)
                self._transform_result(group, column)
            self._write_result(group, result)

    def write_filter_gradient(self, gradient: Array) -> None:
        """Write the gradient [source channels, 3, 3, result channels] of the images convolved."""
        points, transform = range(self.algorithm.points), self.algorithm.transform_filter_gradient
        for depth in loop(0, self.spec.source[2]):
            for channel in loop(0, self.spec.result[2], target().lanes):
                sums = self.grad_filters.shifted(0, 0, depth, channel)
                columns = [transform(*(sums[column, row] for row in points)) for column in points]
                for row, values in enumerate(zip(*columns, strict=True)):
                    for column, value in enumerate(transform(*values)):
                        gradient[depth, row, column, channel] = value

    def _read_source(self, group: Group, source: Reader) -> None:
        algorithm, (height, _, channels) = self.algorithm, self.spec.source
        for image in loop(0, group.images):
            for row in loop(0, (group.tile_rows - 1) * algorithm.step + algorithm.window):
                y = group.first_tile_row * algorithm.step + row - algorithm.padding
                rows, exists = self.source_rows.shifted(0, image, row), (y > -1) & (y < height)
                with when(~exists):
                    for point in range(algorithm.points):
                        rows.at(point).clear(self.spec.tile_columns * channels)
                with when(exists):
                    for channel in loop(0, channels, target().lanes):
                        pixels = _row(
                            source(channel), group.first_image + image, y, self.spec.source[1]
                        )
                        for tile, window in self._windows(pixels):
                            for point, value in enumerate(algorithm.transform_input(*window)):
                                rows[point, 0, 0, tile, channel] = value

    def _windows(
        self, pixels: Callable[[Index, int], list[Value]]
    ) -> Iterator[tuple[Index, list[Value]]]:
        """Yield each tile's window of a row. The pixels that two windows share are read once."""
        algorithm, width = self.algorithm, self.spec.source[1]
        overlap = algorithm.window - algorithm.step
        shared = [Variable(x) for x in pixels(-algorithm.padding, overlap)]
        start = overlap - algorithm.padding
        for tile in self.spec.tiles_across((width - start) // algorithm.step):
            window = [x.value for x in shared] + pixels(
                start + tile * algorithm.step, algorithm.step
            )
            for variable, value in zip(shared, window[-overlap:], strict=True):
                variable.value = value
            yield tile, window

    def _result_rows(self, group: Group) -> Iterator[tuple[Value, Value, Array]]:
        """Yield the image, the row and the part of `result_rows` for each row of the result."""
        outputs = self.algorithm.outputs
        for image in loop(0, group.images):
            for row in loop(0, group.tile_rows * outputs):
                rows = self.result_rows.shifted(
                    0, row % outputs, group.first_tile(image, row // outputs)
                )
                yield group.first_image + image, group.first_tile_row * outputs + row, rows

    def _read_inputs(self, group: Group, inputs: Reader) -> None:
        """Each column of points waits in `result_rows`, until the result's replaces it."""
        algorithm, (height, width, channels) = self.algorithm, self.spec.result
        for image, y, rows in self._result_rows(group):
            for channel in loop(0, channels, target().lanes):
                pixels = _row(inputs(channel), image, minimum(y, height - 1), width)
                for tile in self.spec.tiles_across(width // algorithm.outputs):
                    values = pixels(tile * algorithm.outputs, algorithm.outputs)
                    if height % algorithm.outputs:
                        values = [where(y < height, value, 0) for value in values]
                    for point, value in enumerate(algorithm.transform_tile(*values)):
                        rows[point, 0, tile, channel] = value

    def _transform_source(self, group: Group, column: Value) -> None:
        algorithm, length = self.algorithm, self.spec.tile_columns * self.spec.source[2]
        for image in loop(0, group.images):
            for tile_row in loop(0, group.tile_rows):
                rows = self.source_rows.at(column, image).shifted(tile_row * algorithm.step)
                points = self.source_points.shifted(0, group.first_tile(image, tile_row))
                for index in loop(0, length, target().lanes):
                    window = [rows[row, 0, index] for row in range(algorithm.window)]
                    for point, value in enumerate(algorithm.transform_input(*window)):
                        points[point, 0, index] = value

    def _transform_inputs(self, group: Group, column: Value) -> None:
        """Make the two operands of the filters' gradient."""
        algorithm, terms, lanes = self.algorithm, self.terms, target().lanes
        depth, width = self.spec.source[2], self.spec.result[2]
        points, rows = range(algorithm.points), range(algorithm.outputs)
        if self.spec.tile_columns % terms:
            with when(group.tiles % terms > 0):  # The last tile is paired with zeros.
                for point in points:
                    self.source_points.at(point, group.tiles).clear(depth)
                for row in rows:
                    self.result_rows.at(column, row, group.tiles).clear(width)
        for term in loop(0, (group.tiles + terms - 1) // terms):
            inputs = self.result_rows.at(column).shifted(0, term * terms)
            for channel in loop(0, width, lanes):
                by_tile = [
                    algorithm.transform_tile(*(inputs[row, tile, channel] for row in rows))
                    for tile in range(terms)
                ]
                for point, values in enumerate(zip(*by_tile, strict=True)):
                    self.input_terms[point, term, channel] = as_element(*values)
            for point, first in product(points, range(0, depth, lanes)) if terms == 2 else ():
                pair = (self.source_points.load(point, 2 * term + tile, first) for tile in (0, 1))
                self.source_terms[point, term, first] = as_element(*pair)

    def _multiply(self, group: Group, column: Value, accumulate: Value) -> None:
        points, depth, width = self.algorithm.points, self.spec.source[2], self.spec.result[2]
        per_point = 1 + self.spec.backward
        products = points**2 * per_point
        for row in loop(0, points):
            number = (column * points + row) * per_point
            matmul(
                self.result_points.at(row),
                self.source_points.at(row).pairs(),
                self.filters.at(column, row),
                rows=group.tiles,
                depth=depth // self.terms,
                columns=width,
                each_term=prefetch_share(group, self.activations, number, products),
            )
            if self.spec.backward:
                matmul(
                    self.grad_filters.at(column, row),
                    self.source_terms.at(row).transposed(),
                    self.input_terms.at(row),
                    rows=depth,
                    depth=(group.tiles + self.terms - 1) // self.terms,
                    columns=width,
                    accumulate=accumulate,
                    each_term=prefetch_share(group, self.activations, number + 1, products),
                )

    def _transform_result(self, group: Group, column: Value) -> None:
        for index in loop(0, group.tiles * self.spec.result[2], target().lanes):
            points = [self.result_points[row, 0, index] for row in range(self.algorithm.points)]
            for row, value in enumerate(self.algorithm.transform_output(*points)):
                self.result_rows[column, row, 0, index] = value

    def _write_result(self, group: Group, result: Writer) -> None:
        algorithm, (height, width, channels) = self.algorithm, self.spec.result
        for channel in loop(0, channels, target().lanes):
            with result(channel) as write:
                for image, y, rows in self._result_rows(group):
                    with when(y < height):
                        for tile in self.spec.tiles_across(width // algorithm.outputs):
                            points = [rows[p, 0, tile, channel] for p in range(algorithm.points)]
                            x, values = (
                                tile * algorithm.outputs,
                                algorithm.transform_output(*points),
                            )
                            write(
                                image, y, x, values[: width - x] if isinstance(x, int) else values
                            )


def _row(read: Read, image: Value, row: Value, width: int) -> Callable[[Index, int], list[Value]]:
    """Return a reader of neighbouring pixels. At a constant column they may be padding."""
    return lambda first, count: [
        zeros() if isinstance(x, int) and not 0 <= x < width else read(image, row, x)
        for x in (first + offset for offset in range(count))
    ]
