"""The official CIFAR files: an existing copy, or else torchvision's download. Both are verified."""

import http.client
import urllib.request
from pathlib import Path

from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import check_integrity, download_url

from fastgcil.engine.errors import InputError

PATIENCE_SECONDS = 5
# Where torchvision's tutorial and the usual continual-learning libraries keep their copies.
USUAL_PLACES = (
    ".",
    "data",
    "data/{NAME}",
    "datasets",
    "~/data",
    "~/datasets",
    "~/.avalanche/data/{name}",
)


def find_or_download(name: str, downloads: Path) -> Path:
    """The folder or the archive of "cifar10" or "cifar100"."""
    official = {"cifar10": CIFAR10, "cifar100": CIFAR100}[name]
    sums = [
        *official.train_list,
        *official.test_list,
        (official.meta["filename"], official.meta["md5"]),
    ]
    places = [
        Path(place.format(name=name, NAME=name.upper())).expanduser() for place in USUAL_PLACES
    ]
    for place in (downloads, *places):
        folder: Path = place / official.base_folder
        archive: Path = place / official.filename
        if all(check_integrity(folder / file, md5) for file, md5 in sums):
            return folder
        if check_integrity(archive, official.tgz_md5):
            return archive

    try:
        # torchvision sets no timeout, so a network that drops packets would hang it for minutes.
        probe = urllib.request.Request(official.url, method="HEAD")
        urllib.request.urlopen(probe, timeout=PATIENCE_SECONDS).close()
        download_url(official.url, downloads, official.filename, official.tgz_md5)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise InputError(
            f"There is no copy of {name} here, and its download failed ({error}). Fetch "
            f"{official.url} on another machine, then put it in {downloads} or pass --data PATH. "
            "PATH may be that archive, its unpacked folder, or a folder of Hugging Face Parquet "
            "files. To try fastgcil on generated images, pass --quick."
        ) from error
    return Path(downloads / official.filename)
