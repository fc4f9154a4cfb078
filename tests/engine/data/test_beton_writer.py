import pytest
import torch

from tests.helpers import all_pixels, noise_store, python
from tests.sources import (
    write_with_ffcv,
)

ffcv = pytest.mark.peer("ffcv")


@ffcv
def test_our_file_is_the_one_that_ffcv_writes(tmp_path):
    from ffcv.fields import IntField, RGBImageField

    store = noise_store(3000, 7, 32, 40)  # Two pages.
    store.save(tmp_path / "ours.beton")
    samples = list(zip(all_pixels(store), store.labels.tolist(), strict=True))
    theirs = write_with_ffcv(
        tmp_path / "theirs.beton", samples, {"image": RGBImageField(), "label": IntField()}
    )
    assert (tmp_path / "ours.beton").read_bytes() == theirs.read_bytes()


@ffcv
@pytest.mark.parametrize("os_cache", [True, False])
def test_ffcv_reads_our_file(tmp_path, os_cache):
    from ffcv import Loader

    store = noise_store(3000, 7, 32, 40)
    store.save(tmp_path / "a.beton")
    rows = [0, 2183, 2184, 2999]  # Both sides of a page's end.
    loader = Loader(str(tmp_path / "a.beton"), 4, 1, os_cache, indices=rows)
    [(images, labels)] = list(loader)
    assert torch.equal(torch.as_tensor(images), store.read(rows))
    assert labels.flatten().tolist() == store.labels[rows].tolist()


@ffcv
def test_our_kernels_still_compile_after_ffcvs_loader_has_run(tmp_path):
    """FFCV changes one of Numba's shared types, so this needs a process of its own."""
    noise_store().save(tmp_path / "a.beton")
    program = f"""
import ffcv, numba, fastgcil as fg
from fastgcil.kernels import batch_cpu
path = {str(tmp_path / "a.beton")!r}
list(fg.Loader(fg.Store.open(path), device="cpu"))
list(ffcv.Loader(path, 4, 1))
[signature] = batch_cpu.assemble.signatures
caller = numba.njit(signature)(lambda batch, part, parts: batch_cpu.assemble(batch, part, parts))
print(len(caller.signatures))
"""
    assert python("-c", program).split() == ["1"]
