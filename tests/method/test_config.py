"""DArFaceConfig: recipes, validation and serialization."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
from easydict import EasyDict
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin import DArFaceConfig, DArFaceError
from darface_plugin.method.config import RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
def test_config_round_trips_through_json_and_pickle(recipe):
    config = DArFaceConfig(recipe)
    settings = json.loads(json.dumps(config.to_dict()))
    assert DArFaceConfig.from_mapping(EasyDict(settings)) == config
    assert pickle.loads(pickle.dumps(config)) == config
    assert config.is_off == (recipe == "off")


def test_paper_recipe_has_published_values_unless_overridden():
    config = DArFaceConfig("paper", search_steps=3)
    expected_settings = {
        "ratios": (0.75, 0.15, 0.1),
        "contrastive_weight": 0.7,
        "quality_probability": 0.2,
        "quality_side": None,
        "weighting": "sum",
        "local_warp": "paper",
        "local_pose": False,
        "resolution": None,
        "search_steps": 3,
    }
    assert {name: getattr(config, name) for name in expected_settings} == expected_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"contrastive_wieght": 1}, "Did you mean 'contrastive_weight'"),
        ({"recipe": "papr"}, "Did you mean 'paper'"),
        ({"weighting": "avg"}, "one of mean, sum"),
        ({"search_steps": 1.5}, "an integer"),
        ({"tune": "no"}, "True or False"),
        ({"contrastive_weight": float("inf")}, "contrastive_weight"),
        ({"bump_pixels": 30}, "from 0 to 8"),
        ({"view_weight": 0}, "view_weight"),
        ({"quality_side": 0.1}, "from 2 to 112"),
        ({"resolution": (56, 10)}, "minimum, maximum"),
        ("paper", "a mapping"),
    ],
)
def test_invalid_settings_raise_descriptive_error(settings, message):
    with pytest.raises(DArFaceError, match=message):
        DArFaceConfig.from_mapping(settings)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@given(st.sampled_from(DArFaceConfig.get_field_names()), SCALARS | st.lists(SCALARS, max_size=4))
def test_any_value_is_stored_or_rejected_with_the_setting_name(name, value):
    try:
        config = DArFaceConfig.from_mapping({name: value})
    except DArFaceError as error:
        assert name in str(error)
    else:
        expected = tuple(value) if isinstance(value, list) else value
        assert getattr(config, name) == expected


def test_replacing_the_recipe_keeps_only_explicit_settings():
    config = DArFaceConfig(search_steps=2)
    assert dataclasses.replace(config, recipe="off") == DArFaceConfig("off", search_steps=2)
    changed = dataclasses.replace(config, local_pose=True, recipe="paper")
    assert changed == DArFaceConfig("paper", search_steps=2, local_pose=True)
    assert dataclasses.replace(changed, search_steps=3) == DArFaceConfig("paper", search_steps=3, local_pose=True)


def test_settings_page_documents_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    undocumented_names = [name for name in DArFaceConfig.get_field_names() if f"| `{name}` |" not in manual]
    assert undocumented_names == []
