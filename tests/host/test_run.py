"""`darface run`: one test for each incompatibility between the host and current libraries."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from darface_plugin.data import write_image
from tests.host.harness import parse_logged_values


def run_as_host_script(project, code):
    (project.host / "script.py").write_text(code)
    return project.run_darface("run", "host/script.py")


def test_image_folder_does_not_take_the_backups_of_align_for_an_identity(project, tmp_path):
    pytest.importorskip("torchvision")
    for name in (".replaced/1/ann", "ann", "bob"):
        write_image(tmp_path / "aligned" / name / "face.png", np.zeros((8, 8, 3), np.uint8))
    code = f"from torchvision.datasets import ImageFolder; print(ImageFolder({str(tmp_path / 'aligned')!r}).targets)"
    assert "[0, 1]" in run_as_host_script(project, code).assert_succeeded()


@pytest.mark.parametrize("ranks", [None, 2])
def test_host_trains_validates_and_resumes_without_gpu_or_mxnet(project, ranks):
    project.write_pairs("lfw")
    settings = {"ranks": ranks, "val_targets": ["lfw"], "verbose": 2, "save_all_states": True, "sample_rate": 0.8}
    output = project.run_host(num_epoch=1, **settings).assert_succeeded()
    assert "[lfw][2]Accuracy-Flip" in output
    assert "DArFace" not in output
    steps_per_epoch = len(parse_logged_values("Loss", output))
    output = project.run_host(num_epoch=2, resume=True, **settings).assert_succeeded()
    assert parse_logged_values("Step:", output) == list(range(steps_per_epoch + 1, 2 * steps_per_epoch + 1))


def test_arguments_and_exit_status_are_passed_through(project):
    (project.host / "script.py").write_text("import json, sys; print(json.dumps([__name__, *sys.argv[1:]])); exit(3)")
    result = project.run_darface("run", "--host", "host", "script.py", "--help", "--host", "a b")
    assert result.failed
    device_line, script_output = result.output.splitlines()
    assert device_line == "Device: cpu."
    assert json.loads(script_output) == ["__main__", "--help", "--host", "a b"]


def test_error_names_missing_script(project):
    assert "absent.py" in project.run_darface("run", "absent.py").assert_refused()


def test_single_rank_opens_no_fixed_port(project):
    code = """
import torch.distributed as dist
def fail_rendezvous(*args, **kwargs):
    raise OSError("Address already in use")
dist.distributed_c10d.rendezvous = fail_rendezvous
dist.init_process_group(backend="nccl", init_method="tcp://127.0.0.1:12584", rank=0, world_size=1)
print("ranks:", dist.get_world_size())
"""
    assert "ranks: 1" in run_as_host_script(project, code).assert_succeeded()


def test_apis_of_the_evaluation_scripts_are_available(project):
    code = """
import numpy as np
from backbones import get_model
from menpo.visualize import viewmatplotlib as plots
from scipy.interpolate import interp1d
assert np.array([1.5]).astype(np.int) == 1 and np.array([1]).astype(np.float).dtype == np.float64
assert get_model("iresnet18").fc.in_features == get_model("r18").fc.in_features
assert len(set(map(tuple, plots.sample_colours_from_colourmap(3, "Set2")))) == 3
print(interp1d([0, 0, 1, 1], [0, 2, 4, 9], kind="slinear")(0.5))
"""
    assert run_as_host_script(project, code).assert_succeeded().split()[-1] == "3.0"


def test_exported_model_has_dynamic_batch_and_matches_torch(project):
    import onnxruntime

    from tests.mini_host.backbones import get_model

    network = get_model("tiny", num_features=16).eval()
    torch.save(network.state_dict(), project.directory / "model.pt")
    project.run_darface("run", "host/torch2onnx.py", "model.pt", "model.onnx", "tiny").assert_succeeded()
    session = onnxruntime.InferenceSession(str(project.directory / "model.onnx"), providers=["CPUExecutionProvider"])
    assert not isinstance(session.get_outputs()[0].shape[0], int)
    images = torch.randn(5, 3, 112, 112)
    (embeddings,) = session.run(None, {"data": images.numpy()})
    np.testing.assert_allclose(embeddings, network(images).detach(), atol=1e-4)


def test_corrupt_image_in_host_loader_exits_instead_of_hanging(project):
    for file in (project.faces / "3").iterdir():
        file.write_bytes(b"not an image")
    result = project.run_host()
    assert result.failed
    assert "the loader in dataset.py failed" in result.output


def test_importing_the_package_applies_no_substitution():
    code = """
import sys, numpy, torch
def get_global_state():
    return torch.Tensor.cuda, torch.save, torch.load, torch.distributed.init_process_group, "int" in vars(numpy)
original_state = get_global_state()
import darface_plugin, darface_plugin.host.runner
assert get_global_state() == original_state
assert "mxnet" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
