"""The settings that `attach` reads from its `cfg` argument."""

import argparse
import inspect
import json
import logging

import numpy as np
import pytest
from easydict import EasyDict
from torch import nn

from darface_plugin import DArFaceConfig, DArFaceError
from tests.plugin.runs import IMAGES, make_run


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
        (EasyDict(network="r50", resolution=(112, 112)), "top-level key resolution=.*under the key 'darface'"),
        (argparse.Namespace(search=False), "top-level key search=False"),
        ({"frequent": -1}, "frequent"),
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
        (argparse.Namespace(lr=0.1, view_weight=2, darface={"ramp": 0}), DArFaceConfig(view_weight=2, ramp=0)),
        (EasyDict(network="r50", resolution=(112, 112), darface={"resolution": (10, 56)}), DArFaceConfig()),
        (
            {"ratios": np.float32([0.5, 0.25, 0.25]), "seed": np.int64(3), "frequent": np.int64(2)},
            DArFaceConfig(ratios=(0.5, 0.25, 0.25)),
        ),
    ],
)
def test_settings_take_effect_at_the_top_level_and_under_darface(cfg, expected):
    assert make_run(cfg).darface.config == expected


def test_numpy_values_become_python_values():
    config = DArFaceConfig(
        search_steps=np.int64(2), ramp=np.float32(0.5), tune=np.False_, camera_side=np.array([16, 32])
    )
    expected = DArFaceConfig(search_steps=2, ramp=0.5, tune=False, camera_side=(16, 32))
    assert json.dumps(config.to_dict()) == json.dumps(expected.to_dict())
    assert make_run(config, total_steps=np.int64(4)).train_step().isfinite().all()


def test_log_interval_of_zero_logs_no_metrics(caplog):
    with caplog.at_level(logging.INFO, "darface"):
        make_run({"frequent": 0}).train_step()
    assert "DArFace step" not in caplog.text


@pytest.mark.parametrize(
    ("mean", "std", "gain", "offset"),
    [
        (0, 1, 0.5, 0.5),
        (0, 1, 1, 0),
        (0.5, 0.5, 0.5, 0.5),
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.5, 0.5),
        (127.5, 1, 1, 0),
    ],
)
def test_images_on_another_scale_than_declared_are_refused(mean, std, gain, offset):
    with pytest.raises(DArFaceError, match="Specify their normalization"):
        make_run({"pixel_mean": mean, "pixel_std": std}).train_step(IMAGES * gain + offset)


def test_every_setting_is_in_the_signature_and_the_docstring():
    names = DArFaceConfig.get_field_names()
    assert list(inspect.signature(DArFaceConfig).parameters) == names
    assert [name for name in names if f"    {name}: " not in DArFaceConfig.__doc__] == []
