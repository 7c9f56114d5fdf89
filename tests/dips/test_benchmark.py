"""A quick part of the benchmark of dips, and that it counts the mistakes that are planted."""

import pytest

import batchstudio as bs
from tests.dips import scoring
from tests.dips.training import Event


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("one_outlier_without_noise", 0),
        ("swinging_up_resumed", 0),
        ("a_collapse_after_three_dips_without_noise", 4),
        ("a_tenth_of_the_envs_dip", 1),
        ("a_fall_across_a_resume", 1),
    ],
)
def test_every_event_is_found_and_nothing_else(tmp_path, name, events):
    score = scoring.score(name, 0, tmp_path)
    assert (score.found, score.missed, score.false) == (events, [], [])


def test_a_dip_that_is_absent_late_or_not_in_a_clip_is_missed_and_any_other_is_false(tmp_path):
    training = scoring.generate("two_envs_collapse_without_noise", 0)
    training.harm[:] = 0
    (event,) = scoring.write(training, tmp_path)
    for truth, missed, false in (
        (event, "No dip's clip shows", 0),
        (event._replace(first=2000), "is too late", 0),
        (Event(500, 600, 0, None, False), "No warning", 1),
    ):
        score = scoring.judge(bs.Run(tmp_path), training.steps, [truth])
        assert (score.found, len(score.false)) == (0, false) and missed in score.missed[0]
