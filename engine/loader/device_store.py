"""A store's pixels on a device, and the calls of the batch kernels that serve plans from them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastgcil.engine.data.blobs import image_bytes
from fastgcil.engine.data.readers import require_reader
from fastgcil.engine.data.store import Store
from fastgcil.engine.errors import InputError
from fastgcil.engine.loader import budget, cpu_threads
from fastgcil.engine.loader.batch_plan import BatchPlan
from fastgcil.engine.loader.buffer_pool import BufferPool
from fastgcil.engine.loader.preprocessing import Preprocessing
from fastgcil.engine.loader.read_ahead import read_ahead
from fastgcil.engine.utils.devices import upload
from fastgcil.engine.utils.gpu_support import require_usable
from fastgcil.engine.utils.indices import Rows, as_mask, merge
from fastgcil.kernels.layout import ALL_COLUMNS, ROW

# One launch assembles several small batches, to share its overhead. On a CPU they fit the cache.
VALUES_PER_LAUNCH = {"cpu": 256 * 3072, "cuda": 4096 * 3072}

_resident: WeakKeyDictionary[Store, dict[torch.device, tuple[Tensor, Tensor]]]
_resident = WeakKeyDictionary()


class DeviceStore:
    """A store's pixels, labels and preprocessing on one device.

    Row r's image starts at byte `starts[r]` of `data`, so selecting rows moves no pixels.
    """

    decodes_each_batch = False  # If this is true, `feed` must come before each `assemble`.

    def __init__(
        self, store: Store, data: Tensor, starts: Tensor, preprocessing: Preprocessing
    ) -> None:
        self.device = data.device
        self.preprocessing = preprocessing
        self.shape = preprocessing.shape
        self.classes = store.classes
        self.data = data
        self.starts = starts
        self.labels = torch.tensor(store.labels, device=self.device)
        affine = (preprocessing.statistics or store.normalization).affine().astype(np.float32)
        self.affine = torch.tensor(affine, device=self.device)
        self.tensors = (self.data, self.starts, self.labels, self.affine)
        for_numba = data.view(torch.int8), *self.tensors[1:]
        self._arrays = [tensor.numpy() for tensor in for_numba] if data.is_cpu else []
        self._pool = BufferPool()
        # Each size of batch is tuned by itself.
        self._tuners: defaultdict[int, cpu_threads.Tuner] = defaultdict(cpu_threads.Tuner)
        self._zero_cursor = torch.tensor([0], device=self.device)

    def stage(self, rows: Rows) -> None:
        """Get these rows ready to be served. A resident store has all its rows ready."""

    def feed(self, batches: Iterable[NDArray[Any]]) -> Iterator[None]:
        """Make the next batch's rows ready each time that the result is advanced.

        `batches` gives each batch's rows, which `stage` was given. A kernel may read them if it is
        queued on the current CUDA stream before any feed of this store is advanced again.
        """
        return (None for _ in batches)

    def evaluation_batches(self, rows: Rows, images: Tensor, labels: Tensor) -> Iterator[None]:
        """Fill the tensors from `buffers` with each batch of `rows` in turn, without augmenting."""
        plan = self.preprocessing.plan(rows)
        uploaded = upload(plan, self.device)
        for first in self._feed_plan(plan, len(images)):
            self.assemble(uploaded, images[: len(rows) - first], labels[: len(rows) - first], first)
            yield

    def _feed_plan(self, plan: BatchPlan, batch_size: int) -> Iterator[int]:
        """Yield the index of each batch's first entry, once the batch's rows are ready."""
        firsts = range(0, len(plan), batch_size)
        if not self.decodes_each_batch:
            return iter(firsts)
        ready = self.feed(plan[first : first + batch_size, ROW] for first in firsts)
        return (first for first, _ in zip(firsts, ready, strict=True))

    def buffers(self, count: int, dtype: torch.dtype, soft: bool) -> tuple[Tensor, Tensor]:
        """Allocate channels-last images [count, 3, H, W] and their targets.

        The targets are probabilities [count, classes] if `soft`, and otherwise class ids [count].
        """
        height, width = self.shape
        strides = (height * width * 3, 1, width * 3, 3)
        images = torch.empty_strided(
            (count, 3, height, width), strides, dtype=dtype, device=self.device
        )
        shape = (count, self.classes) if soft else (count,)
        return images, torch.empty(
            shape, dtype=torch.float32 if soft else torch.int64, device=self.device
        )

    def assemble(
        self,
        plan: Tensor,
        images: Tensor,
        targets: Tensor,
        first: int = 0,
        cursor: Tensor | None = None,
        stride: int = 0,
    ) -> None:
        """Fill the tensors from `buffers`, starting at the plan's entry `first + cursor * stride`.

        `cursor` is one integer on the device, and None counts as 0. If it is negative, nothing is
        written.
        """
        if self.device.type == "cuda":
            from fastgcil.kernels import augment_triton, batch_triton

            cursor = self._zero_cursor if cursor is None else cursor
            batch = *self.tensors, plan, cursor, images.permute(0, 2, 3, 1), targets, first, stride
            with torch.cuda.device(self.device):
                if plan.shape[1] == ALL_COLUMNS:
                    augment_triton.assemble(*batch, bool(self.preprocessing.augment.jitter[1]))
                else:
                    batch_triton.assemble(*batch)
            return
        step = 0 if cursor is None else int(cursor)
        if step < 0:
            return
        first += step * stride
        as_float32 = images.float()  # The CPU's kernel writes only float32.
        self._assemble_on_cpu(
            plan.numpy(), first, as_float32.numpy().transpose(0, 2, 3, 1), targets.numpy()
        )
        if as_float32 is not images:
            images.copy_(as_float32)

    def serve(
        self, plan: BatchPlan, batch_size: int, dtype: torch.dtype, soft: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the whole plan in batches. A batch's memory is not reused while it is held."""
        values = batch_size * max(image_bytes(self.shape), self.classes * soft)
        batches = 1 if self.decodes_each_batch else VALUES_PER_LAUNCH[self.device.type] // values
        stride = batch_size * max(1, batches)
        uploaded = None if self.data.is_cpu else upload(plan, self.device)
        for first in self._feed_plan(plan, stride):
            count = min(stride, len(plan) - first)
            if uploaded is None:
                yield from self._serve_on_cpu(plan, first, count, batch_size, dtype, soft)
                continue
            images, targets = self.buffers(count, dtype, soft)
            self.assemble(uploaded, images, targets, first)
            # Views from `split` would share one version counter, so that changing a batch in place
            # would break the backward pass of another.
            yield from zip(
                images.unsafe_split(batch_size), targets.unsafe_split(batch_size), strict=True
            )

    def _serve_on_cpu(
        self, plan: BatchPlan, first: int, count: int, size: int, dtype: torch.dtype, soft: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Assemble `count` entries in one launch, and yield them in batches of `size`."""
        values = self._pool.take((count, *self.shape, 3))
        targets = np.empty((count, self.classes), np.float32) if soft else np.empty(count, np.int64)
        self._assemble_on_cpu(plan, first, values, targets)
        values = values.transpose(0, 3, 1, 2)
        for start in range(0, count, size):
            # A tensor that is made from a slice has a storage of its own, and is saved alone.
            images = torch.from_numpy(values[start : start + size])
            images = images if dtype == torch.float32 else images.to(dtype)
            yield images, torch.from_numpy(targets[start : start + size])

    def _assemble_on_cpu(
        self, plan: BatchPlan, first: int, images: NDArray[Any], targets: NDArray[Any]
    ) -> None:
        batch = (*self._arrays, plan, first, images, targets)
        cpu_threads.assemble(batch, images.size, self._tuners[images.size])


class StagedStore(DeviceStore):
    """Holds some rows' decoded images in one buffer, whose address a CUDA graph can rely on.

    If `capacity` rows fit in `room` bytes, `stage` decodes all of its rows. Otherwise it decodes as
    many as fit beside one batch, and `feed` decodes the others whenever a batch has them.
    """

    def __init__(
        self,
        store: Store,
        device: torch.device,
        reader: str,
        preprocessing: Preprocessing,
        capacity: int | Rows,
        batch_size: int | None,
        room: int,
    ) -> None:
        self._store = store
        self._reader = reader
        shapes = preprocessing.own_shapes
        self._sizes = 3 * np.broadcast_to(
            np.prod(store.shape if shapes is None else shapes, -1), len(store)
        )
        if isinstance(capacity, np.ndarray):
            largest = np.sort(self._sizes[capacity])[::-1]
        else:
            largest = np.sort(self._sizes)[::-1][:capacity]
        size = self._once_bytes = int(largest.sum())
        if batch_size and size > room:
            batch_bytes = int(largest[:batch_size].sum())
            size = max(room, batch_bytes)
            self._once_bytes = size - batch_bytes
        if size > (free := budget.free_bytes(device)):
            raise InputError(
                f"{len(largest[:batch_size]):,} rows of {store.origin} need {size / 1e9:,.1f} "
                f"GB on {device}, which has {free / 1e9:,.1f} GB. Use smaller batches or images."
            )
        self._decoded = np.zeros(len(store), np.bool_)
        data = torch.empty(size, dtype=torch.uint8, device=device)
        budget.take(self, device, size)
        if self._once_bytes < largest.sum():
            # A step that is only tried out, as before a capture, has no `feed`. Its missing rows
            # point at offset 0, where it should find an image that is not blank.
            noise = np.random.default_rng(0).integers(256, size=largest[0], dtype=np.uint8)
            data[: len(noise)].copy_(torch.from_numpy(noise))
        starts = torch.zeros(len(store), dtype=torch.int64, device=device)
        super().__init__(store, data, starts, preprocessing)

    def stage(self, rows: Rows) -> None:
        rows = merge(rows)  # A reservoir may hold a row twice.
        fitting = rows[self._sizes[rows].cumsum() <= self._once_bytes]
        self.decodes_each_batch = len(fitting) < len(rows)
        self._decoded = as_mask(len(self._store), fitting)
        self._read(self.data, fitting)
        self.starts.zero_()
        self._point_at(0, fitting)

    def feed(self, batches: Iterable[NDArray[Any]]) -> Iterator[None]:
        if not self.decodes_each_batch:
            yield from super().feed(batches)
            return
        missing = (np.unique(rows[~self._decoded[rows]]).astype(np.int64) for rows in batches)
        ready = read_ahead(missing, self._sizes, self._read, pinned=self.data.is_cuda)
        if self.data.is_cuda and self._reader == "dali":  # It decodes on the GPU, in this thread.
            ready = (
                (rows, self._read(self.data.new_empty(int(self._sizes[rows].sum())), rows))
                for rows in missing
            )
        for rows, pixels in ready:
            if self.data.is_cuda:  # A kernel on any CUDA stream may still read the last batch.
                torch.cuda.synchronize(self.device)
            self.data[self._once_bytes :][: len(pixels)].copy_(pixels)
            self._point_at(self._once_bytes, rows)
            yield

    def _read(self, buffer: Tensor, rows: Rows) -> Tensor:
        """Decode rows end to end into the start of `buffer`, and return the part that they fill."""
        pixels = buffer[: self._sizes[rows].sum()]
        own_shapes = self.preprocessing.own_shapes is not None
        images = pixels if own_shapes else pixels.view(len(rows), *self._store.shape, 3)
        self._store.read_into(images, rows, self._reader)
        return pixels

    def _point_at(self, offset: int, rows: Rows) -> None:
        """Record that these rows lie end to end in the buffer, from this offset on."""
        starts = offset + self._sizes[rows].cumsum() - self._sizes[rows]
        self.starts.index_copy_(0, upload(rows.copy(), self.device), upload(starts, self.device))


def to_device(
    store: Store,
    device: torch.device,
    reader: str,
    capacity: int | Rows,
    preprocessing: Preprocessing | None = None,
    batch_size: int | None = None,
    share: float = 1,
) -> DeviceStore:
    """Return the store on `device`.

    A store that needs no decoding and fits is copied there whole, once, and all callers share the
    copy. Any other is staged: `stage` and `feed` decode its rows through `reader`.

    Args:
        store: The images.
        device: Where batches will be assembled.
        reader: What decodes the images.
        capacity: The most rows that `stage` will be given at once, or the rows themselves.
        preprocessing: How the images are served. The default is the paper's.
        batch_size: The most rows that `feed` will be given at once. With None, `stage` decodes
            all of its rows whatever the budget, and no `feed` is needed.
        share: The share of the budget for decoded images that this store may take.
    """
    require_reader(reader)
    require_usable(device)
    preprocessing = preprocessing or Preprocessing(store.shape)
    plain = store.plain if preprocessing.own_shapes is None else store.blobs.all_raw
    copies = _resident.setdefault(store, {})
    # On the CPU the mapped file is served with no copy, whatever its size.
    fits = device.type == "cpu" or device in copies
    fits = fits or store.blobs.data.nbytes <= budget.free_bytes(device) // 2
    if reader != "native" or not plain or not fits:
        room = budget.available(device, share)
        return StagedStore(store, device, reader, preprocessing, capacity, batch_size, room)
    if device not in copies:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(store.blobs.data).to(device)
        copies[device] = data, torch.from_numpy(store.blobs.starts).to(device)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # From now on any CUDA stream may read it.
    return DeviceStore(store, *copies[device], preprocessing)
