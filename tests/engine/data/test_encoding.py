"""Stores that keep images at their own shapes, raw or as JPEG."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgcil as fg
from fastgcil.engine.cli.main import main
from fastgcil.engine.data import beton, beton_writer
from fastgcil.engine.data.split import validation_split
from tests.helpers import READERS, all_pixels, noise
from tests.sources import encode, put, smooth


def jpeg(height, width, seed=0, **options):
    return encode(smooth(height, width, seed), "JPEG", **options)


def seen(content):
    picture = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
    return np.asarray(picture.convert("RGB"))


def stored(store, row):
    blob = store.blobs[row]
    return blob if store.blobs.raw[row] else seen(blob.tobytes())


def prepared(root, files, **options):
    for i, content in enumerate(files):
        put(root / f"source/a/{i:02}.jpg", content)
    return fg.Store.open(fg.prepare(root / "source", root / "out", **options) / "train.beton")


@pytest.fixture
def photos():
    """Return four JPEGs that can be kept, and then three files that can't."""
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    PIL.Image.fromarray(smooth(20, 24)).convert("CMYK").save(cmyk := io.BytesIO(), "JPEG")
    grey = encode(smooth(40, 30)[..., 0], "JPEG")
    kept = [jpeg(32, 48), jpeg(32, 48, 1, progressive=True), grey, jpeg(50, 33, subsampling=0)]
    return [*kept, jpeg(16, 40, exif=turned), cmyk.getvalue(), encode(smooth(9, 30))]


def test_mixed_sizes_keep_their_jpegs_and_lose_no_pixel(tmp_path, photos):
    store = prepared(tmp_path, [photos[0] + b"\r\ntrailer", *photos[1:]])
    assert store.blobs.raw.tolist() == [False] * 4 + [True] * 3
    assert [store.blobs[row].tobytes() for row in range(4)] == photos[:4]
    for row, content in enumerate(photos):
        assert np.array_equal(stored(store, row), seen(content))
    assert store.known and store.shape == (224, 224)
    assert np.allclose(store.mean, all_pixels(store).mean((0, 1, 2)) / 255)
    again = fg.Store.open(fg.prepare(tmp_path / "out", tmp_path / "again") / "train.beton")
    assert again.fingerprint == store.fingerprint


@pytest.mark.parametrize("reader", READERS[1:])
def test_each_reader_decodes_the_jpegs_that_are_kept(tmp_path, photos, reader):
    prepared(tmp_path, photos)
    store = fg.Store.open(tmp_path / "out/train.beton", size=16)
    error = all_pixels(store, reader=reader).astype(int) - all_pixels(store)
    assert abs(error).mean((1, 2, 3)).max() < 6


@pytest.mark.parametrize(
    ("options", "raw"),
    [({}, True), ({"encoding": "raw"}, True), ({"encoding": "original"}, False)],
)
def test_jpegs_of_one_shape_are_raw_unless_asked(tmp_path, photos, options, raw):
    store = prepared(tmp_path, photos[:2], **options)
    assert (store.plain, store.shape) == (raw, (32, 48))
    assert np.array_equal(all_pixels(store), [*map(seen, photos[:2])])


@pytest.mark.parametrize("encoding", [None, "jpeg"])
def test_max_side_scales_only_larger_images(tmp_path, encoding):
    files = [jpeg(20, 30), jpeg(400, 200), encode(smooth(30, 90))]
    store = prepared(tmp_path, files, max_side=30, encoding=encoding)
    assert store.blobs.shapes.tolist() == [[20, 30], [30, 15], [10, 30]]
    assert store.blobs.raw.tolist() == [False, not encoding, not encoding]
    assert store.blobs[0].tobytes() == files[0]
    expected = PIL.Image.fromarray(seen(files[1])).resize((15, 30), PIL.Image.Resampling.BILINEAR)
    assert abs(stored(store, 1) - np.asarray(expected, int)).mean() < (8 if encoding else 1.5)


def test_each_option_has_its_own_cache(tmp_path, photos):
    prepared(tmp_path, photos)
    choices = [{}, {"max_side": 16}, {"encoding": "raw"}, {"size": 16, "encoding": "jpeg"}]
    for source in ("source", "out"):
        stores = [fg.load(tmp_path / source, holdout=0.5, **each)[0] for each in choices]
        assert len({store.fingerprint for store in stores}) == 4
    for options in ({"size": 8, "max_side": 8}, {"encoding": "png"}, {"max_side": 0}):
        with pytest.raises(fg.InputError, match=r"max.side|encoding"):
            fg.load(tmp_path / "source", **options)


def test_splits_of_other_shapes_are_served_alike(tmp_path):
    pair = [[(image, i % 2) for i, image in enumerate(noise(4, side, side))] for side in (6, 8)]
    train, test = fg.load(pair)
    assert train.shape == test.shape == (224, 224)
    assert (train.blobs.common_shape, test.blobs.common_shape) == ((6, 6), (8, 8))


def test_copies_stay_on_one_side_whatever_their_bytes(tmp_path):
    originals = [jpeg(16, 16 + i, i) for i in range(5)]
    commented = [jpeg(16, 16 + i, i, comment="again") for i in range(5)]
    store = prepared(tmp_path, [*originals, *commented, *(encode(seen(x)) for x in originals)])
    rows, held = validation_split(store, 0.4)
    sides = fg.load(tmp_path / "source", holdout=0.4)
    assert np.array_equal(sides[0].blobs.shapes, store.blobs.shapes[rows])
    assert sides[1].blobs.shapes[:, 1].tolist() == held.blobs.shapes[:, 1].tolist() == [18, 20] * 3


@pytest.mark.parametrize("cut", [2, 40, 500])
def test_a_cut_jpeg_is_named_and_leaves_no_store(tmp_path, photos, cut):
    with pytest.raises(fg.InputError, match=r"07\.jpg: it won't decode"):
        prepared(tmp_path, [*photos, encode(noise(1, 32, 32)[0], "JPEG")[:-cut]])
    assert not (tmp_path / "out").exists()


def test_the_commands_and_save_work_on_mixed_sizes(tmp_path, photos, capsys):
    store = prepared(tmp_path, photos)
    assert main(["info", str(tmp_path / "out")]) == 0
    assert "3 raw, 4 JPEG" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "out"), "--out", str(tmp_path / "wds")]) == 0
    store.save(tmp_path / "saved.beton")
    back = fg.prepare(tmp_path / "wds", tmp_path / "back") / "train.beton"
    for copy in map(fg.Store.open, (back, tmp_path / "saved.beton")):
        assert (copy.fingerprint, copy.class_names) == (store.fingerprint, ("a",))
        assert np.array_equal(copy.blobs.shapes, store.blobs.shapes)


@given(widths=st.lists(st.integers(1, 6000), min_size=1, max_size=12))
def test_no_blob_crosses_a_page_though_the_page_grows(tmp_path, widths):
    images = [noise(1, 1, width, width) for width in widths]
    with (tmp_path / "a.beton").open("wb") as file:
        writer = beton_writer.BlobWriter(file, len(images))
        for image in images:
            writer.add_blobs(image.reshape(1, -1), image.shape[1:3], raw=True)
        writer.write_tables(np.zeros(len(images), np.int64))
    blobs = beton.read(tmp_path / "a.beton")[0]
    page = np.fromfile(tmp_path / "a.beton", beton.HEADER, 1)["page"][0]
    assert np.array_equal(blobs.starts // page, (blobs.starts + blobs.sizes - 1) // page)
    assert all(np.array_equal(blobs[row], image[0]) for row, image in enumerate(images))


@pytest.mark.peer("ffcv")
@pytest.mark.parametrize("os_cache", [True, False])
def test_ffcv_reads_a_store_of_mixed_sizes(tmp_path, photos, monkeypatch, os_cache):
    from ffcv import Loader
    from ffcv.fields.decoders import CenterCropRGBImageDecoder

    # The second of these fills a page, and the third makes the page grow.
    monkeypatch.setattr(beton_writer, "PAGE", 1 << 21)
    large = [encode(smooth(side, side, side), "BMP") for side in (600, 640, 900)]
    store = prepared(tmp_path, [*photos[:2], *large, *photos[2:]])
    pipelines = {"image": [CenterCropRGBImageDecoder((8, 8), 1)]}
    loader = Loader(str(store.path), len(store), 1, os_cache, pipelines=pipelines)
    [(images, labels)] = list(loader)
    error = np.asarray(images, int) - all_pixels(fg.Store.open(store.path, size=8))
    assert abs(error).mean((1, 2, 3)).max() < 12
    assert not labels.any()


@pytest.mark.peer("dali")
def test_dali_reads_an_export_of_mixed_sizes(tmp_path, photos):
    from nvidia.dali import Pipeline, fn

    prepared(tmp_path, photos)
    assert main(["export", str(tmp_path / "out"), "--out", str(tmp_path)]) == 0
    with Pipeline(len(photos), 1, None) as pipeline:
        files = {"paths": [f"{tmp_path}/train.tar"], "index_paths": [f"{tmp_path}/train.idx"]}
        encoded, labels = fn.readers.webdataset(**files, ext=["jpg;png", "cls"])
        pipeline.set_outputs(fn.decoders.image(encoded, device="cpu"), labels)
    images, labels = pipeline.run()
    for row, content in enumerate(photos):
        assert abs(np.array(images[row], int) - seen(content)).mean() < 2
        assert labels.at(row).tobytes() == bytes(8)
