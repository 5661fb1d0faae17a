"""The split of a batch into clean images, global views and local views."""

import re

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from darface_plugin import BatchSplitter, DArFaceError


@given(batch_size=st.integers(5, 2048), seed=st.integers(0, 2**31))
def test_source_indices_are_distinct_except_for_view_pairs(batch_size, seed):
    clean_count, global_count, local_count = BatchSplitter().sizes(batch_size)
    source_indices = BatchSplitter()(batch_size, torch.Generator().manual_seed(seed))
    assert len(source_indices) == clean_count + global_count + local_count == batch_size
    assert abs(global_count - 0.15 * batch_size) <= 0.5 + 1e-9
    assert abs(local_count - 0.1 * batch_size) <= 0.5 + 1e-9
    assert len(source_indices.unique()) == clean_count + global_count
    _, global_indices, local_indices = source_indices.split([clean_count, global_count, local_count])
    assert torch.equal(local_indices, global_indices[:local_count])


@given(global_twentieths=st.integers(0, 20), local_twentieths=st.integers(0, 20), batch_size=st.integers(1, 100))
def test_each_nonzero_ratio_gets_an_image_or_error_gives_a_valid_size(global_twentieths, local_twentieths, batch_size):
    clean_twentieths = 20 - global_twentieths - local_twentieths
    assume(local_twentieths <= global_twentieths and clean_twentieths >= 0)
    splitter = BatchSplitter((clean_twentieths / 20, global_twentieths / 20, local_twentieths / 20))
    try:
        counts = splitter.sizes(batch_size)
    except DArFaceError as error:
        batch_size = int(re.search(r"at least (\d+)", str(error))[1])
        counts = splitter.sizes(batch_size)
    _, global_count, local_count = counts
    assert sum(counts) == batch_size
    assert local_count <= global_count
    assert [count > 0 for count in counts] == [ratio > 0 for ratio in splitter.ratios]


def test_every_image_is_equally_likely_to_be_deformed():
    generator = torch.Generator().manual_seed(0)
    global_slice = slice(15, 18)  # In a batch of 20.
    global_indices = torch.cat([BatchSplitter()(20, generator)[global_slice] for _ in range(2000)])
    counts = global_indices.bincount()
    assert counts.min() > 240
    assert counts.max() < 360


def test_batch_too_small_for_a_view_pair_is_rejected():
    with pytest.raises(DArFaceError, match=r"at least 5 images.*received 4\. Increase batch_size"):
        BatchSplitter().sizes(4)


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        ((0.7, 0.15, 0.1), "sum to 0.95"),
        ((0.75, 0.25), "three numbers"),
        ((1.2, -0.1, -0.1), "three numbers"),
        ((float("nan"), 0, 0), "three numbers"),
        ("abc", "three numbers"),
        ((0.75, 0.1, 0.15), "no more local than global"),
    ],
)
def test_invalid_ratios_are_rejected(ratios, message):
    with pytest.raises(DArFaceError, match=message):
        BatchSplitter(ratios)
