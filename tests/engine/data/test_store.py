import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgcil as fg
from fastgcil.engine.data import beton_writer
from tests.helpers import all_pixels, noise, noise_store

METADATA = 24 + 2 * 1041


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Nine rows, five to a page."""
    monkeypatch.setattr(beton_writer, "PAGE", 1024)
    noise_store(9, 3).save(path := tmp_path / "train.beton")
    return path


def damage(path, offset, content):
    data = bytearray(path.read_bytes())
    data[offset : offset + len(content)] = content
    path.write_bytes(data)


@given(count=st.integers(1, 30), height=st.integers(1, 20), width=st.integers(1, 20))
def test_a_saved_store_opens_as_it_was(tmp_path, monkeypatch, count, height, width):
    monkeypatch.setattr(beton_writer, "PAGE", 1024)
    images = noise(count, height, width)
    store = fg.Store.from_arrays(images, np.arange(count) % 2, ["é", "猫"])
    store.save(tmp_path / "a.beton", overwrite=True)
    opened = fg.Store.open(tmp_path / "a.beton")
    assert np.array_equal(all_pixels(opened), images)
    assert np.array_equal(opened.labels, store.labels)
    assert (opened.class_names, opened.fingerprint) == (("é", "猫"), store.fingerprint)
    assert opened.mean == pytest.approx((images / 255).mean((0, 1, 2)))
    assert opened.std == pytest.approx((images / 255).std((0, 1, 2)), abs=1e-12)


def test_a_store_keeps_its_own_copy_of_tensors():
    images, labels = torch.from_numpy(noise(3)), torch.tensor([0, 1, 0])
    store = fg.Store.from_arrays(images, labels)
    images.zero_()
    labels.fill_(9)
    assert np.array_equal(store.read([False, True, True]), noise(3)[1:])
    assert store.labels.tolist() == [0, 1, 0]


def test_plain_lists_are_accepted():
    assert np.array_equal(all_pixels(fg.Store.from_arrays(noise(2).tolist(), [0, 1])), noise(2))


def test_saving_never_overwrites_unasked(saved):
    with pytest.raises(fg.InputError, match=r"train\.beton exists"):
        noise_store().save(saved)
    assert len(fg.Store.open(saved)) == 9


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (noise(2) / 255, [0, 1], "uint8.*not float64"),
        (noise(2).astype(int) * 2, [0, 1], "0 to 255, not int64"),
        (noise(2).transpose(0, 3, 1, 2), [0, 1], r"shape \[N, H, W, 3\]"),
        (noise(2), [0], "2 images and 1 labels"),
        (noise(2), [0, -1], "not -1"),
        (noise(2), [0, 10**12], "class ids from 0 to 999,999"),
    ],
)
def test_bad_arrays_name_their_cause(images, labels, cause):
    with pytest.raises(fg.InputError, match=cause):
        fg.Store.from_arrays(images, labels)


def test_one_altered_pixel_is_noticed(saved):
    start = int(fg.Store.open(saved).blobs.starts[4])
    damage(saved, start, bytes([saved.read_bytes()[start] ^ 1]))
    with pytest.raises(fg.InputError, match=r"train\.beton doesn't match the checksum"):
        fg.Store.open(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "Upgrade fastgcil"),
        ({"statistics": 1}, "damaged"),
        ({"class_names": ["a"]}, "label 2"),
    ],
)
def test_a_bad_sidecar_is_refused(saved, change, cause):
    sidecar = saved.with_suffix(".beton.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | change))
    with pytest.raises(fg.InputError, match=cause):
        fg.Store.open(saved)


@pytest.mark.parametrize(
    ("offset", "content", "cause"),
    [
        (0, struct.pack("<H", 3), "version 3"),
        (8, struct.pack("<Q", 2**62), "inside its metadata"),
        (16, struct.pack("<Q", 2**63), "inside its allocation table"),
        (24, b"\xff", "custom type"),
        (24 + 1041, b"\0", "no field can be the label"),
        (METADATA, b"\7", "row 0 is neither raw nor a JPEG"),
        (METADATA + 1, struct.pack("<HH", 65535, 65535), "row 0 has a side outside"),
        (METADATA + 1, struct.pack("<H", 9), "row 0 has a size that doesn't fit"),
        (METADATA + 24 + 5, struct.pack("<Q", 2**40), "row 1 points outside"),
        (METADATA + 24 + 5, struct.pack("<Q", 3073), "row 1 has a pointer that"),
        (METADATA + 16, struct.pack("<q", -4), "not -4"),
    ],
)
def test_damage_is_named_even_with_no_checksum(saved, offset, content, cause):
    saved.with_suffix(".beton.json").unlink()
    damage(saved, offset, content)
    with pytest.raises(fg.InputError, match=f"train.beton.*{cause}"):
        fg.Store.open(saved)


def test_a_file_cut_anywhere_is_refused(saved):
    saved.with_suffix(".beton.json").unlink()
    whole = saved.read_bytes()
    for length in [*range(0, len(whole), 61), len(whole) - 24, len(whole) - 1]:
        saved.write_bytes(whole[:length])
        with pytest.raises(fg.InputError, match=r"train\.beton"):
            fg.Store.open(saved)


STRUCTURE = st.one_of(
    st.integers(0, 26),
    st.just(24 + 1041),
    st.integers(METADATA, METADATA + 215),
    st.integers(5120, 5335),
)


@settings(max_examples=600)
@given(
    edits=st.lists(st.tuples(STRUCTURE, st.binary(min_size=1, max_size=8)), min_size=1, max_size=3)
)
def test_a_fuzzed_file_is_refused_or_gives_the_right_pixels(saved, edits):
    path = saved.with_name("fuzzed.beton")
    path.write_bytes(saved.read_bytes())
    for offset, content in edits:
        damage(path, offset, content)
    try:
        store = fg.Store.open(path)
        pixels = all_pixels(store)
    except fg.InputError as error:
        assert "fuzzed.beton" in str(error)
    else:
        assert pixels.tobytes() == noise(9)[: len(store)].tobytes()
