"""Generated inputs, and running on several ranks."""

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from darface_plugin.cli import app
from darface_plugin.host.compat.repairs import get_cuda_redirects
from tests import simulated_cuda

MINI_HOST = Path(__file__).with_name("mini_host")


def run_darface(*arguments):
    """Run a command in this process, and return its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def make_smooth_images(count, size=(112, 112), seed=0, dtype=torch.float32):
    coarse = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(seed), dtype=dtype) * 2 - 1
    return F.interpolate(coarse, size, mode="bilinear")


def run_on_ranks(world_size, function, *arguments, host=None, cuda=False):
    """Run `function(rank, world_size, *arguments)` in new processes under gloo, with `host` importable."""
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(
            _run_rank, (world_size, f"{directory}/store", host, cuda, function, arguments), world_size
        )


def _run_rank(rank, world_size, store, host, cuda, function, arguments):
    torch.set_num_threads(1)
    if cuda and simulated_cuda.is_simulated():
        simulated_cuda.start_simulation()
    if not cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for redirect in get_cuda_redirects():
            redirect.patch().start()
    if host:
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(host))
    store = torch.distributed.FileStore(store, world_size)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=2)
    )
    function(rank, world_size, *arguments)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def gather_rows(tensor):
    """Concatenate every rank's tensor along dimension 0."""
    parts = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, tensor.detach().cpu())
    return torch.cat(parts)


def compute_relative_error(value, reference):
    return ((value.double() - reference).norm() / reference.norm()).item()
