import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from darface_plugin.data import FaceLoader, RecordIO, open_source
from darface_plugin.errors import DArFaceError
from tests.conftest import ROOT
from tests.data.sets import FORMATS, RECORDIO_SETS, encode_image, load_expected, make_image, write_files, write_records
from tests.simulated_cuda import is_simulated

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

IMAGE_COUNT = 43
# The default start method may import torch anew in every worker, which takes seconds.
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else None


def write_numbered_dataset(directory, damaged=(), count=IMAGE_COUNT, size=112):
    """Write a dataset in which image i has label i."""
    images = (b"not an image" if key in damaged else encode_image(make_image(key, size)) for key in range(count))
    return RecordIO(write_records(directory, [(key, key, image) for key, image in enumerate(images)]))


def make_loader(source, batch_size=4, num_workers=0, start_method=FORK, **settings):
    settings = {"num_classes": len(source), "seed": 7, **settings}
    start_method = start_method if num_workers else None
    return FaceLoader(source, batch_size, num_workers=num_workers, multiprocessing_context=start_method, **settings)


def read_epoch(loader, number=0):
    loader.sampler.set_epoch(number)
    images, labels = zip(*loader)
    assert len(images) == len(loader)
    return torch.cat(images), torch.cat(labels)


def are_equal(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second))


class ReferenceDataset:
    """The reference dataset: each worker seeds the global generator and draws one number for each image."""

    def __init__(self, first_seed):
        self.first_seed = first_seed

    def __len__(self):
        return IMAGE_COUNT

    def __getitem__(self, index):
        image = torch.from_numpy(make_image(index)).permute(2, 0, 1)
        return ((image.flip(2) if torch.rand(1) < 0.5 else image) / 255 - 0.5) / 0.5, index

    def seed_worker(self, worker):
        torch.manual_seed(self.first_seed + worker)


@pytest.mark.parametrize("rank, world_size, workers, batch_size", [(0, 1, 1, 20), (1, 2, 2, 2), (2, 3, 3, 5)])
def test_batches_and_global_rng_equal_a_plain_loader(tmp_path, rank, world_size, workers, batch_size):
    faces = ReferenceDataset(7 + workers * rank)
    sampler = DistributedSampler(faces, world_size, rank, seed=7)
    settings = {"num_workers": workers, "drop_last": True, "multiprocessing_context": FORK}
    plain = DataLoader(faces, batch_size, sampler=sampler, worker_init_fn=faces.seed_worker, **settings)
    face_loader = make_loader(write_numbered_dataset(tmp_path), batch_size, workers, rank=rank, world_size=world_size)
    results = []
    for loader in (plain, face_loader):
        torch.manual_seed(0)
        results.append((*read_epoch(loader, 3), torch.get_rng_state()))
    assert isinstance(face_loader, DataLoader)
    assert are_equal(*results)


def test_an_epoch_depends_only_on_seed_and_number(tmp_path):
    source = write_numbered_dataset(tmp_path, damaged={5})
    reused_loader = make_loader(source)
    first, second = read_epoch(reused_loader, 0), read_epoch(reused_loader, 1)
    torch.rand(3)
    assert are_equal(second, read_epoch(make_loader(source), 1))
    assert not are_equal(first, second)
    assert not are_equal(first, read_epoch(make_loader(source, seed=99), 0))


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_batches_are_not_read_and_the_rest_are_unchanged(tmp_path, workers):
    images, labels = read_epoch(make_loader(write_numbered_dataset(tmp_path / "a"), 4, workers), 1)
    skipped_count = 3 * 4
    loader = make_loader(write_numbered_dataset(tmp_path / "b", damaged=labels[:skipped_count].tolist()), 4, workers)
    loader.sampler.set_epoch(1)
    loader.sampler.start_batch = 3
    assert are_equal(map(torch.cat, zip(*loader)), (images[skipped_count:], labels[skipped_count:]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_worker_with_ignored_signals_stops_only_for_its_parent(tmp_path):
    loader = make_loader(write_numbered_dataset(tmp_path), 4, 1)
    loader.worker_ignored_signals = (signal.SIGTERM, signal.SIGUSR1)
    other_children = set(multiprocessing.active_children())
    batches = iter(loader)
    (worker,) = set(multiprocessing.active_children()) - other_children
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}"], check=True)
    assert len(list(itertools.islice(batches, len(loader)))) == len(loader)
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


class AllFormatsSource:
    """Every reference set and an image directory as one source, so that one spawned worker tries them all."""

    exif = False

    def __init__(self, directory):
        sources = [*(open_source(FORMATS / name) for name in RECORDIO_SETS), open_source(directory)]
        self.items = [(source, index) for source in sources for index in range(len(source))]

    def __len__(self):
        return len(self.items)

    def read(self, index):
        return self.items[index][0].read(self.items[index][1])

    def name(self, index):
        return str(index)


@pytest.mark.parametrize("start_method", [FORK, "spawn"])
def test_workers_read_every_format(tmp_path, start_method):
    source = AllFormatsSource(write_files(tmp_path, {"é a/1.png": encode_image(make_image(0, 600))}))
    cv2.resize(make_image(0, 900), (800, 800))  # starts OpenCV's threads before the fork
    settings = {"batch_size": 1, "num_classes": 2**25}
    images, labels = read_epoch(make_loader(source, num_workers=1, start_method=start_method, **settings))
    assert sorted(labels.tolist()) == sorted([0, *(y for name in RECORDIO_SETS for y in load_expected(name)["labels"])])
    assert are_equal((images, labels), read_epoch(make_loader(source, **settings)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_image_is_logged_once_and_replaced_with_its_label(tmp_path, caplog, workers):
    loader = make_loader(write_numbered_dataset(tmp_path, damaged={5, 6}), 1, workers)
    read_epoch(loader, 0)
    images, labels = read_epoch(loader, 1)
    assert set(labels.tolist()) == set(range(IMAGE_COUNT)) - {5, 6}
    for image, label in zip(((images + 1) * 127.5).round().permute(0, 2, 3, 1).numpy(), labels.tolist()):
        assert np.array_equal(image, make_image(label)) or np.array_equal(image[:, ::-1], make_image(label))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "key 5:" in caplog.text and "key 6:" in caplog.text


def test_at_most_one_percent_of_images_may_be_damaged(tmp_path):
    at_limit = make_loader(write_numbered_dataset(tmp_path / "a", range(7), 700, size=4), 100, size=4)
    assert len(read_epoch(at_limit)[1]) == 700
    with pytest.raises(DArFaceError, match="at most 1% of them damaged, received 8"):
        read_epoch(make_loader(write_numbered_dataset(tmp_path / "b", range(8), 700, size=4), 100, size=4))


@pytest.mark.parametrize("workers", [0, 1])
def test_dataset_with_no_decodable_image_raises(tmp_path, workers):
    with pytest.raises(DArFaceError, match=r"^Training images.*train\.rec, key"):
        read_epoch(make_loader(write_numbered_dataset(tmp_path, range(4), 4), 2, workers))


@pytest.mark.parametrize("label, remedy", [(2, "num_classes to at least 3"), (-1, "from 0")])
def test_a_label_out_of_range_raises(tmp_path, label, remedy):
    write_records(tmp_path, [(0, 0, encode_image(make_image(0))), (1, label, encode_image(make_image(1)))])
    with pytest.raises(DArFaceError, match=f"key 1: expected a label from 0 to 1, received {label}.*{remedy}"):
        read_epoch(make_loader(RecordIO(tmp_path), 2, 1))


class ExitingSource(RecordIO):
    def read(self, index):
        os._exit(1)


def test_a_dead_worker_is_an_error():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        read_epoch(make_loader(ExitingSource(FORMATS / "b_im2rec"), 2, 1))


@pytest.mark.parametrize("settings", [{"batch_size": 13}, {"batch_size": 0}, {"rank": 1}, {"num_workers": -1}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(DArFaceError, match=f"^{next(iter(settings))}: expected"):
        make_loader(RecordIO(FORMATS / "b_im2rec"), **settings)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_prefetched_batches_equal_the_cpus_while_the_gpu_lags(tmp_path, workers):
    source = write_numbered_dataset(tmp_path)
    batches = []
    busy = torch.eye(4 if is_simulated() else 4096, device="cuda")
    for images, labels in make_loader(source, 4, workers, device="cuda"):
        assert images.is_cuda and labels.is_cuda and labels.dtype == torch.int64
        for _ in range(10):
            busy = busy @ busy
        batches.append((images.clone(), labels.clone()))
    assert are_equal(map(torch.cat, zip(*batches)), read_epoch(make_loader(source, 4, workers)))


def compare_with_host(host, *directories):
    """Runs in its own process, since it imports the host's modules and may install the mxnet shim."""
    from darface_plugin.host.compat import launcher

    launcher.install_shims()
    sys.path.insert(0, host)
    import dataset
    import utils.utils_distributed_sampler as sampling

    dataset.DataLoaderX = lambda local_rank, pin_memory, **rest: DataLoader(multiprocessing_context=FORK, **rest)
    dataset.get_dist_info = lambda: (1, 2)
    assert sampling.get_dist_info() == (0, 1)  # so the seed needs no broadcast
    for directory in directories:
        results = []
        for loader in (
            dataset.get_dataloader(directory, 0, 2, seed=7, num_workers=2),
            make_loader(open_source(directory), 2, 2, rank=1, world_size=2),
        ):
            torch.manual_seed(0)
            results.append((*read_epoch(loader, 0), *read_epoch(loader, 1), torch.get_rng_state()))
        assert are_equal(*results), directory


@pytest.mark.upstream
def test_batches_and_global_rng_equal_the_hosts(tmp_path, upstream):
    write_files(tmp_path, {f"{key % 5}/{key}.jpg": encode_image(make_image(key), ".jpg") for key in range(IMAGE_COUNT)})
    directories = [tmp_path, FORMATS / "a_insightface", FORMATS / "b_im2rec", FORMATS / "e_png_grey"]
    command = [sys.executable, "-m", __name__, upstream, *directories]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    compare_with_host(*sys.argv[1:])
