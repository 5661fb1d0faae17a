"""Loading weights into a given module."""

import pytest
import torch
from torch import nn

from darface_plugin.errors import DArFaceError
from darface_plugin.models.weights import load_weights
from tests.models.test_tensor_files import DirectoryCreator


def make_network(output_size=3):
    return nn.Sequential(nn.Linear(2, output_size), nn.BatchNorm1d(output_size))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_loads_weights_with_or_without_a_prefix(tmp_path, prefix, is_wrapped):
    source = make_network()
    target = make_network()
    torch.save({prefix + key: value for key, value in source.state_dict().items()}, tmp_path / "model.pt")
    load_weights(nn.ModuleDict({"module": target}) if is_wrapped else target, tmp_path / "model.pt")
    assert torch.equal(target[0].weight, source[0].weight)


def test_loads_the_backbone_from_a_checkpoint(tmp_path):
    source = make_network()
    target = make_network()
    torch.save({"epoch": 3, "state_dict_backbone": source.state_dict()}, tmp_path / "checkpoint.pt")
    load_weights(target, tmp_path / "checkpoint.pt")
    assert torch.equal(target[0].weight, source[0].weight)


def test_names_every_mismatch_and_loads_nothing(tmp_path):
    target = make_network()
    original_weight = target[0].weight.clone()
    state = make_network().state_dict()
    state["extra"] = state.pop("0.bias")
    state["1.bias"] = torch.zeros(4)
    torch.save(state, tmp_path / "model.pt")
    message = r"1 missing \(0.bias\); 1 unexpected \(extra\); 1 of another shape \(1.bias is \(4,\), not \(3,\)\)"
    with pytest.raises(DArFaceError, match=message):
        load_weights(target, tmp_path / "model.pt")
    assert torch.equal(target[0].weight, original_weight)


def test_executes_no_code_from_a_weights_file(tmp_path):
    torch.save({"weight": DirectoryCreator(tmp_path / "created")}, tmp_path / "model.pt")
    with pytest.raises(DArFaceError, match="other objects"):
        load_weights(make_network(), tmp_path / "model.pt")
    assert not (tmp_path / "created").exists()
