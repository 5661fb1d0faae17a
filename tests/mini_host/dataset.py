import queue
import threading
from pathlib import Path

import mxnet as mx
import numpy as np
import torch
from torch.utils import data

from utils.utils_distributed_sampler import make_sampler, seed_worker


class FaceDataset(data.Dataset):
    def __getitem__(self, index):
        encoded, label = self.read_item(index)
        image = torch.from_numpy(mx.image.imdecode(encoded).asnumpy()).permute(2, 0, 1)
        if torch.rand(1) < 0.5:
            image = image.flip(2)
        return (image.contiguous() / 255 - 0.5) / 0.5, int(label)

    def __len__(self):
        return len(self.items)


class DirectoryDataset(FaceDataset):
    def __init__(self, root):
        directories = sorted(path for path in root.iterdir() if path.is_dir())
        self.items = [
            (file, label) for label, directory in enumerate(directories) for file in sorted(directory.iterdir())
        ]

    def read_item(self, index):
        file, label = self.items[index]
        return file.read_bytes(), label


class RecordDataset(FaceDataset):
    def __init__(self, root):
        self.file = mx.recordio.MXIndexedRecordIO(str(root / "train.idx"), str(root / "train.rec"), "r")
        first_header, _ = mx.recordio.unpack(self.file.read_idx(0))
        self.items = range(1, int(first_header.label[0])) if first_header.flag else list(self.file.keys)

    def read_item(self, index):
        header, encoded = mx.recordio.unpack(self.file.read_idx(self.items[index]))
        return encoded, np.ravel(header.label)[0]


class PrefetchThread(threading.Thread):
    def __init__(self, batches):
        super().__init__(daemon=True)
        self.batches = batches
        self.ready = queue.Queue(4)

    def run(self):
        for batch in self.batches:
            self.ready.put(batch)
        self.ready.put(None)


class DeviceLoader(data.DataLoader):
    def __init__(self, gpu, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gpu = gpu
        self.copy_stream = torch.cuda.Stream(gpu)

    def __iter__(self):
        thread = PrefetchThread(super().__iter__())
        thread.start()
        for batch in iter(thread.ready.get, None):
            with torch.cuda.stream(self.copy_stream):
                batch = [tensor.to(device=self.gpu) for tensor in batch]
            torch.cuda.current_stream().wait_stream(self.copy_stream)
            yield batch


def get_dataloader(root_dir, local_rank, batch_size, dali=False, dali_aug=False, seed=2048, num_workers=2):
    root = Path(root_dir)
    dataset = RecordDataset(root) if (root / "train.rec").exists() else DirectoryDataset(root)
    return DeviceLoader(
        local_rank,
        dataset,
        batch_size,
        sampler=make_sampler(dataset, seed),
        num_workers=num_workers,
        worker_init_fn=lambda worker: seed_worker(worker, num_workers, seed),
        drop_last=True,
    )
