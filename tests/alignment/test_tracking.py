"""The tracker prefers a split track to a merged one."""

import numpy as np
import pytest

from darface_plugin.alignment.scrfd import Face
from darface_plugin.alignment.tracking import Tracker


def run_tracker(frames, frame_rate=30):
    """Return the track numbers of each frame. A face is (left, appearance angle in radians), and is 40 px wide."""
    tracker = Tracker()
    numbers = []
    for frame_index, frame in enumerate(frames):
        faces = [Face(np.array([left, 0, left + 40, 40]), np.zeros((5, 2)), 0.9) for left, _ in frame]
        appearances = [np.array([np.cos(angle), np.sin(angle)]) for _, angle in frame]
        numbers.append(tracker.update(frame_index, frame_index / frame_rate, faces, appearances))
    return numbers


def test_follows_faces_in_any_detection_order():
    assert run_tracker([[(0, 0), (100, 0)], [(105, 0), (5, 0)]]) == [[1, 2], [2, 1]]


@pytest.mark.parametrize("missed_frame_count, expected_number", [(5, 1), (6, 2)])
def test_bridges_only_short_gaps(missed_frame_count, expected_number):
    assert run_tracker([[(0, 0)], *[[]] * missed_frame_count, [(0, 0)]])[-1] == [expected_number]


def test_ends_track_after_many_frames_that_are_one_tick_apart():
    assert run_tracker([[(0, 0)], *[[]] * 20, [(0, 0.8)]], frame_rate=90_000)[-1] == [2]


def test_links_consecutive_frames_at_low_frame_rate():
    assert run_tracker([[(0, 0)], [(5, 0)], [], [(5, 0)]], frame_rate=1) == [[1], [1], [], [2]]


def test_ends_both_tracks_where_similar_faces_cross():
    frames = [[(left, 0), (96 - left, 0)] if abs(48 - left) > 8 else [(48, 0)] for left in range(0, 97, 4)]
    numbers = run_tracker(frames)
    assert numbers[0] == numbers[5] == [1, 2]
    assert not {1, 2} & set(numbers[-1])


def test_ends_track_at_cut_to_similar_face_in_same_position():
    similar_angle = np.arccos(0.85)
    assert run_tracker([[(0, 0)]] * 10 + [[(0, similar_angle)]] * 2)[-3:] == [[1], [2], [2]]
