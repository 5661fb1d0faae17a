"""Complete runs on a GPU or the simulated device, where no CUDA call may be redirected to the CPU."""

import re
from functools import partial

import pytest
import torch

from tests.host.faults import kill_at, set_environment
from tests.host.harness import Project, parse_logged_values
from tests.simulated_cuda import is_simulated, start_simulation

pytestmark = pytest.mark.cuda


def get_device_options(setup=None):
    """Return the options of a run on the device, in which each process first calls `setup`."""
    return {"setup": partial(simulate_and_set_up, setup)} if is_simulated() else {"gpu": True, "setup": setup}


def simulate_and_set_up(setup):
    start_simulation()
    if setup:
        setup()


def report_replays():
    replay = torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: print(f"replayed {id(graph)}", flush=True) or replay(graph)


def count_graphs(output):
    assert "without CUDA graphs" not in output, output
    return len(set(re.findall(r"replayed (\d+)", output)))


def test_run_does_not_redirect_cuda_calls(project):
    code = """
import torch, torch.distributed as dist
dist.init_process_group(backend="nccl", store=dist.HashStore(), rank=0, world_size=1)
ones = torch.ones(1).cuda()
dist.all_reduce(ones)
print("found", dist.get_backend(), ones.device, torch.ones(1).to(device=0).device, torch.cuda.Stream().device)
"""
    (project.host / "script.py").write_text(code)
    output = project.run_darface("run", "host/script.py", **get_device_options()).assert_succeeded()
    assert f"found {'gloo' if is_simulated() else 'nccl'} cuda:0 cuda:0 cuda:0" in output


def test_two_ranks_replay_graphs_and_resume_on_one(project):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    project.write_pairs("lfw")
    settings = {"fp16": True, "batch_size": 5, "ramp": 0, "val_targets": ["lfw"], "verbose": 7, "sample_rate": 0.8}
    output = project.train(ranks=2, **settings, **get_device_options(report_replays)).assert_succeeded()
    assert count_graphs(output) >= 4  # The search around its collectives, and the backbone's two passes.
    first, second = [project.load_file(f"out/checkpoint_gpu_{rank}.pt")["state_dict_backbone"] for rank in range(2)]
    assert torch.equal(first["fc.weight"], second["fc.weight"])
    project.train(resume=True, **{**settings, "batch_size": 10}, **get_device_options()).assert_succeeded()


def test_patched_script_replays_the_backbone_only_on_the_experimental_path(project):
    project.run_darface("patch", "--host", "host").assert_succeeded()
    graph_counts = []
    for flag in (0, 1):
        options = get_device_options(partial(set_up_experimental_path, flag))
        output = project.run_host(fp16=True, num_epoch=2, darface={"ramp": 0}, **options).assert_succeeded()
        graph_counts.append(count_graphs(output))
    assert graph_counts[0] > 0 and graph_counts[1] == graph_counts[0] + 2


def set_up_experimental_path(flag):
    set_environment(DARFACE_EXPERIMENTAL_GPU=flag)
    report_replays()


def train_validate_and_resume(project):
    project.write_pairs("lfw")
    settings = {"fp16": True, "val_targets": ["lfw"], "verbose": 4, "sample_rate": 0.8, "num_epoch": 6}
    interrupted = project.train(**settings, **get_device_options(partial(kill_at, "step", 18)))
    assert interrupted.failed and "[lfw][16]Accuracy-Flip" in interrupted.output, interrupted.output
    saved = project.load_file("out/checkpoint_gpu_0.pt")
    assert saved["epoch"] == 4

    output = project.train(resume=True, **settings, **get_device_options()).assert_succeeded()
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
@pytest.mark.cuda(simulated=False)
def test_real_host_trains_and_resumes_in_fp16(tmp_path, upstream):
    project = Project(tmp_path, upstream, network="r18", batch_size=8)
    saved = train_validate_and_resume(project)["darface"]["scaler"]
    final = project.load_file("out/checkpoint_gpu_0.pt")["darface"]["scaler"]
    assert final["scale"] < saved["scale"] or final["_growth_tracker"] == saved["_growth_tracker"] + 8
    project.run_darface(
        "run", "host/inference.py", "--network", "r18", "--weight", "out/model.pt", **get_device_options()
    ).assert_succeeded()
