import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastgcil as fg
from fastgcil.engine.loader import cpu_threads, device_store
from fastgcil.kernels import batch_cpu
from tests.helpers import noise_store, numbered_store, python, to_levels


def served(loader):
    return [label for _, labels in loader for label in labels.tolist()]


def assert_same(batches, others):
    torch.testing.assert_close(list(batches), list(others), atol=0, rtol=0, check_device=False)


def test_batches_have_pytorchs_form(device):
    loader = fg.Loader(noise_store(42, 6, 5, 7), batch_size=16, device=device)
    for _ in range(3):
        batches = list(loader)
        assert [len(images) for images, _ in batches] == [16, 16, 10]
    images, labels = batches[0]
    assert len(loader) == 3
    assert (images.shape, images.dtype, labels.dtype) == ((16, 3, 5, 7), torch.float32, torch.int64)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert images.device == labels.device == device


@given(
    rows=st.lists(st.integers(0, 49), max_size=40),
    exemplars=st.lists(st.integers(0, 49), max_size=20),
    size=st.integers(1, 20),
    form=st.sampled_from([list, np.array, torch.tensor, lambda r: np.isin(np.arange(50), r)]),
)
def test_an_epoch_serves_each_selected_row_once(rows, exemplars, size, form):
    loader = fg.Loader(numbered_store(50), form(rows), exemplars=form(exemplars), batch_size=size)
    assert sorted(served(loader)) == sorted({*rows, *exemplars})
    assert len(loader) == len(list(loader))


def test_a_changed_subset_is_served_exactly(device):
    loader = fg.Loader(numbered_store(100), batch_size=16, device=device)
    for start, size in enumerate([1, 15, 17, 60, 17, 0, 1]):
        assert sorted(served(loader.select(range(start, start + size)))) == [
            *range(start, start + size)
        ]


def test_a_pass_under_way_keeps_its_rows():
    loader = fg.Loader(numbered_store(50), range(10), batch_size=2, shuffle=False)
    under_way = iter(loader)
    next(under_way)
    loader.select([40])
    assert served(under_way) == [*range(2, 10)]
    assert served(loader) == [40]


@pytest.mark.parametrize("mixing", [{"mixup": 1.0}, {"cutmix": 1.0}])
@pytest.mark.parametrize("per_sample", [False, True])
def test_images_and_targets_are_mixed_alike(device, mixing, per_sample):
    store = numbered_store(100, side=16)
    loader = fg.Loader(
        store, batch_size=32, augment=False, per_sample=per_sample, device=device, **mixing
    )
    for images, targets in loader:
        targets = targets.cpu().numpy()
        assert to_levels(images, store).mean((1, 2, 3)) == pytest.approx(
            targets @ np.arange(100), abs=1e-3
        )
        assert targets.sum(1) == pytest.approx(1)
        assert (len(set(targets.max(1).round(5)) - {1}) > 1) == per_sample or len(targets) < 32


def test_partners_of_one_class_lose_no_label_mass(device):
    [(_, targets)] = fg.Loader(noise_store(20, 1), mixup=1.0, per_sample=True, device=device)
    assert targets.tolist() == [[1.0]] * 20


def test_a_batch_never_changes_once_handed_out(device):
    loader = fg.Loader(noise_store(), batch_size=8, mixup=1.0, device=device)
    pairs = [((x, y), (x.clone(), y.clone())) for _ in range(2) for x, y in loader]
    assert_same(*zip(*pairs, strict=True))


@pytest.mark.parametrize(
    "hold", [lambda x: x[1, 2], lambda x: x.numpy()[1:], lambda x: x.detach(), torch.from_dlpack]
)
def test_any_view_of_a_batch_keeps_its_memory_from_being_reused(hold, monkeypatch):
    monkeypatch.setitem(device_store.VALUES_PER_LAUNCH, "cpu", 1)
    loader = fg.Loader(noise_store(), batch_size=4)
    view = hold(next(iter(loader))[0])
    copy = np.array(view.tolist())
    addresses = {images.data_ptr() for images, _ in loader}
    assert np.array_equal(view.tolist(), copy)
    assert len(addresses) <= 3


def test_many_batches_a_launch_are_the_same_batches(device, monkeypatch):
    def epoch(batches_per_launch):
        monkeypatch.setitem(
            device_store.VALUES_PER_LAUNCH, device.type, batches_per_launch * 8 * 192
        )
        return list(fg.Loader(noise_store(), batch_size=8, mixup=1.0, device=device))

    singly, together = epoch(1), epoch(3)
    assert_same(singly, together)
    weight = torch.ones((), requires_grad=True, device=device)
    loss = (weight * together[0][0]).sum()
    together[1][0].zero_()
    loss.backward()
    assert weight.grad == singly[0][0].sum()


def test_a_batch_from_the_cpu_is_saved_without_its_neighbours():
    for tensor in next(iter(fg.Loader(noise_store(), batch_size=8, mixup=1.0))):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_seed_fixes_every_byte_on_any_device_and_thread_count(device, monkeypatch):
    monkeypatch.setattr(cpu_threads, "VALUES_PER_THREAD", 1)

    def epochs(seed, threads, where="cpu"):
        torch.set_num_threads(threads)
        loader = fg.Loader(noise_store(), batch_size=25, mixup=0.4, seed=seed, device=where)
        return [batch for _ in range(8) for batch in loader]  # Past the trials of one thread.

    first = epochs(3, 1)
    assert_same(first, epochs(3, 2, device))
    assert device.type == "cuda" or batch_cpu.assemble_in_parts.signatures
    assert not torch.equal(first[0][0], first[3][0])
    assert not torch.equal(first[0][0], epochs(4, 1)[0][0])


def test_a_loader_leaves_torchs_threads_and_generators_alone():
    program = """
import os
os.environ["NUMBA_NUM_THREADS"] = "4"
import numpy as np, torch, fastgcil as fg
torch.set_num_threads(2)
state = torch.get_rng_state()
list(fg.Loader(fg.Store.from_arrays(np.ones((2048, 32, 32, 3), np.uint8), [0] * 2048)))
print(torch.get_num_threads(), torch.equal(state, torch.get_rng_state()))
"""
    assert python("-c", program).split() == ["2", "True"]


def test_padding_is_black(device):
    images = np.zeros((41, 12, 12, 3), np.uint8)
    images[1:] = 255
    store = fg.Store.from_arrays(images, [0] * 41)
    [(batch, _)] = fg.Loader(store, range(1, 41), device=device)
    assert set(to_levels(batch, store).round(2).ravel()) == {0, 255}


def test_evaluation_serves_plain_rows_in_order_and_uses_no_epoch():
    store = noise_store()
    loader, twin = (fg.Loader(store, [7, 3], exemplars=[3, 20], mixup=1.0) for _ in range(2))
    [(images, labels)] = loader.eval()
    assert labels.tolist() == [1, 3, 2]
    assert to_levels(images, store) == pytest.approx(store.read([7, 3, 20]).numpy(), abs=1e-3)
    assert_same(loader.train(), twin)


def test_set_epoch_repeats_an_epoch():
    loader = fg.Loader(noise_store(), batch_size=16)
    epochs = [list(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert_same([*loader, *loader], epochs[1] + epochs[2])


@pytest.mark.parametrize("stop", [0, 1, 3, 4, 6])
def test_a_restored_loader_carries_on(stop):
    def make():
        return fg.Loader(noise_store(), batch_size=16, mixup=1.0)

    def forever(loader):
        while True:
            yield from loader

    first, second = make(), make()
    batches = forever(first)
    list(islice(batches, stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.set_epoch(stop // 4)  # As Lightning does after restoring.
    assert_same(islice(forever(second), 7), islice(batches, 7))


def test_a_state_from_other_rows_is_refused():
    loader = fg.Loader(noise_store(), batch_size=16)
    next(iter(loader))
    with pytest.raises(fg.InputError, match="other rows or settings"):
        fg.Loader(noise_store(), range(50), batch_size=16).load_state_dict(loader.state_dict())


@given(count=st.integers(1, 50), ranks=st.integers(1, 5), drop_last=st.booleans())
def test_ranks_share_the_rows_in_equal_steps(count, ranks, drop_last):
    options = {"batch_size": 4, "world_size": ranks, "drop_last": drop_last}
    loaders = [fg.Loader(numbered_store(50), range(count), rank=r, **options) for r in range(ranks)]
    shares = [served(loader) for loader in loaders]
    rows = [row for share in shares for row in share]
    assert len({len(share) for share in shares}) == 1
    if drop_last:
        assert len(rows) == len(set(rows)) == count - count % (4 * ranks)
    else:
        assert set(rows) == set(range(count))
        assert len(rows) < count + ranks
    assert sorted(row for loader in loaders for row in served(loader.eval())) == [*range(count)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rows": [60]}, r"row 60 is outside 0\.\.59"),
        ({"rows": [-1]}, "row -1"),
        ({"exemplars": [99]}, "Exemplars: row 99"),
        ({"rows": [True] * 59}, "mask of shape"),
        ({"rows": [0, 1] * 30}, "look like a mask"),
        ({"rows": [0.5]}, "must be integers"),
        ({"batch_size": 0}, "batch_size"),
        ({"mixup": -1}, "mixup"),
        ({"mixup": 1, "cutmix": 1}, "not both"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"dtype": torch.uint8}, "dtype"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"reader": "zip"}, "Unknown reader"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(fg.InputError, match=cause):
        fg.Loader(noise_store(), **options)
