"""Complete runs on a GPU, where no CUDA call may be redirected to the CPU."""

from functools import partial

import pytest
import torch

from tests.host.faults import kill_at
from tests.host.harness import Project, parse_logged_values

pytestmark = pytest.mark.cuda


def test_run_does_not_redirect_cuda_calls(project):
    code = """
import torch, torch.distributed as dist
dist.init_process_group(backend="nccl", init_method="tcp://127.0.0.1:12584", rank=0, world_size=1)
ones = torch.ones(1).cuda()
dist.all_reduce(ones)
print("found", dist.get_backend(), ones.device, torch.ones(1).to(device=0).device, torch.cuda.Stream().device)
"""
    (project.host / "script.py").write_text(code)
    assert (
        "found nccl cuda:0 cuda:0 cuda:0" in project.run_darface("run", "host/script.py", gpu=True).assert_succeeded()
    )


def train_validate_and_resume(project):
    project.write_pairs("lfw")
    settings = {"gpu": True, "fp16": True, "val_targets": ["lfw"], "verbose": 4, "sample_rate": 0.8, "num_epoch": 6}
    interrupted = project.train(setup=partial(kill_at, "step", 18), **settings)
    assert interrupted.failed and "[lfw][16]Accuracy-Flip" in interrupted.output, interrupted.output
    saved = project.load_file("out/checkpoint_gpu_0.pt")
    assert saved["epoch"] == 4

    output = project.train(resume=True, **settings).assert_succeeded()
    assert parse_logged_values("DArFace step", output) == list(range(17, 25)) and "[lfw][24]Accuracy-Flip" in output
    # The step after the save is repeated, with the same weights, batch and random draws.
    assert parse_logged_values("total", output)[0] == pytest.approx(
        parse_logged_values("total", interrupted.output)[16], rel=0.05
    )
    model = project.load_file("out/model.pt")
    assert all(value.is_contiguous() and value.isfinite().all() for value in model.values())
    assert any(not torch.equal(value, saved["state_dict_backbone"][key]) for key, value in model.items())
    return saved


def test_miniature_host_trains_and_resumes_in_fp16(project):
    assert train_validate_and_resume(project)["darface"]["scaler"]["scale"] > 0


@pytest.mark.upstream
def test_real_host_trains_and_resumes_in_fp16(tmp_path, upstream):
    project = Project(tmp_path, upstream, network="r18", batch_size=8)
    saved = train_validate_and_resume(project)["darface"]["scaler"]
    final = project.load_file("out/checkpoint_gpu_0.pt")["darface"]["scaler"]
    assert final["scale"] < saved["scale"] or final["_growth_tracker"] == saved["_growth_tracker"] + 8
    project.run_darface(
        "run", "host/inference.py", "--network", "r18", "--weight", "out/model.pt", gpu=True
    ).assert_succeeded()
