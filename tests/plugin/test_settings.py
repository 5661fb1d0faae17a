"""The settings that `attach` reads from its `cfg` argument."""

import argparse
import inspect

import pytest
from easydict import EasyDict
from torch import nn

from darface_plugin import DArFaceConfig, DArFaceError
from tests.plugin.runs import make_run


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"darface": {"ratio": 1}}, "Did you mean 'ratios'"),
        ({"contrastive_wieght": 0}, "Did you mean 'contrastive_weight'"),
        ({"contrastive": 0, "recipe": "paper"}, "received 'contrastive'. Did you mean 'contrastive_weight'"),
        (EasyDict(blur=1), "received 'blur'.*under the key 'darface'"),
        ({"network": "r50", "recipie": "paper"}, "Did you mean 'recipe'"),
        ({"recipe": "off", "darface": {"recipe": "paper"}}, "Specify it once"),
        ({"curriculum": "progress", "search_during_ramp": False}, "curriculum='steps'"),
        (DArFaceConfig(margin="adaface"), "an AdaFace head"),
    ],
)
def test_invalid_settings_are_refused_by_name(cfg, message):
    with pytest.raises(DArFaceError, match=message):
        make_run(cfg)


def test_head_without_centres_is_refused():
    with pytest.raises(DArFaceError, match=r"Unsupported head.*matrix of centres"):
        make_run(head=nn.CrossEntropyLoss())


@pytest.mark.parametrize(
    ("cfg", "expected"),
    [
        ({"contrastive_weight": 0}, DArFaceConfig(contrastive_weight=0)),
        ({"recipe": "paper", "total_step": 9}, DArFaceConfig("paper")),
        ({"model": {"depth": 50}, "darface": {}}, DArFaceConfig()),
        (EasyDict(network="r50", recipe="off", margin=0.5, resolution=112, global_step=0), DArFaceConfig("off")),
        (argparse.Namespace(lr=0.1, search=False, darface={"ramp": 0}), DArFaceConfig(search=False, ramp=0)),
    ],
)
def test_settings_take_effect_at_the_top_level_and_under_darface(cfg, expected):
    assert make_run(cfg).darface.config == expected


def test_every_setting_is_in_the_signature_and_the_docstring():
    names = DArFaceConfig.get_field_names()
    assert list(inspect.signature(DArFaceConfig).parameters) == names
    assert [name for name in names if f"    {name}: " not in DArFaceConfig.__doc__] == []
