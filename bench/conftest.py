"""What the suites share. Their pixels are noise: speed doesn't depend on what an image shows."""

import os
import time

import numba  # noqa: F401 (It counts the cores on import, so that must come before any pinning.)
import numpy as np
import pytest
import torch

import fastgcil as fg
from fastgcil.engine.train.runtime import device_name

CORES = sorted(os.sched_getaffinity(0))


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def pytest_collection_modifyitems(items):
    # FFCV's background threads leave OpenMP teams behind, after which OpenMP stops spinning and
    # every other rival's second thread is slower.
    items.sort(key=lambda item: "FFCV" in item.name)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["device"] = device_name(torch.device(config.getoption("--device")))
    machine_info["cores"], machine_info["torch"] = len(CORES), torch.__version__


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """Makes stores on disk, once each. The default is the size of CIFAR-100's training set."""
    made = {}

    def make(rows=50_000, side=32):
        if (rows, side) not in made:
            images = np.random.default_rng(rows).integers(
                256, size=(rows, side, side, 3), dtype=np.uint8
            )
            path = tmp_path_factory.mktemp("store") / "train.beton"
            store = fg.Store.from_arrays(images, np.arange(rows) % 100)
            store.described(name="synthetic noise", synthetic=True).save(path)
            made[rows, side] = fg.Store.open(path)
        return made[rows, side]

    return make


@pytest.fixture
def limit_threads():
    """Holds the process to some cores, so that no loader gains by background threads."""
    before = torch.get_num_threads()

    def pin(cores):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            try:  # noqa: SIM105
                os.sched_setaffinity(int(thread), cores)
            except ProcessLookupError:
                pass

    def limit(count):
        pin(CORES[:count])
        torch.set_num_threads(count)

    yield limit
    pin(CORES)
    torch.set_num_threads(before)


@pytest.fixture
def measure(benchmark, device):
    """Times `work`, with the device drained, and files it as one cell of a table in the report."""

    def run(work, table, row, column, *, images=None, seconds=1.0, rounds=None, setup=None):
        def drained():
            result = work()
            if device != "cpu":
                torch.cuda.synchronize()
            return result

        if rounds is None:  # Warm up, and then fill about this many seconds.
            for _ in range(2):
                if setup:
                    setup()
                start = time.perf_counter()
                drained()
            rounds = int(np.clip(seconds / (time.perf_counter() - start), 3, 200))
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(table=table, row=row, column=column, images=images)
        return benchmark.pedantic(drained, setup=setup, rounds=rounds)

    return run
