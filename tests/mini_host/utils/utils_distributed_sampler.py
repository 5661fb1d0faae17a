import random

import numpy as np
import torch
import torch.distributed as dist


def setup_seed(seed):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


def seed_worker(worker, num_workers, seed):
    setup_seed(seed + worker + num_workers * dist.get_rank())


def make_sampler(dataset, seed):
    shared_seed = torch.tensor(seed, device="cuda")
    dist.broadcast(shared_seed, 0)
    return torch.utils.data.DistributedSampler(dataset, seed=shared_seed.item())
