"""Episodes that end at once or at an unmarked time limit, beside ordinary falls."""

import numpy as np
import pytest

import batchstudio as bs
from tests.analysis.test_explain import ENVS, STEPS, explained, healthy
from tests.support import stool
from tests.support.findings import place

MODEL = stool.model()
NOTE = ["termination/ended_early"]


def standing(steps=120, envs=16):
    """Returns rows of stools that stand in different places."""
    qpos = np.tile(MODEL.qpos0, (steps, envs, 1))
    qpos[..., 0] = np.arange(envs)
    return {"qpos": qpos}


def every(length, steps=120, envs=16):
    """Returns the ends of episodes of one length, of which the first are cut short at random."""
    return (
        np.arange(steps)[:, None] + np.random.default_rng(0).integers(0, length, envs)
    ) % length == 0


def logged(folder, arrays, settings=None, **options):
    with bs.Probe(MODEL, history=0.4, dt=stool.DT, log=folder, **options) as probe:
        probe.tag(settings=settings or {})
        for step in range(len(arrays["qpos"])):
            probe.record({name: each[step] for name, each in arrays.items()})
    return {each.key: each for each in bs.Run(folder).explain() if each.kind == "termination"}


def test_a_term_that_holds_from_the_start_is_named_with_the_pose():
    arrays = stool.rows(MODEL, fails=lambda data: data.qpos[2] < 0.35, steps=20)
    (finding,) = stool.found(MODEL, arrays).values()
    assert (finding.key, finding.severity) == ("termination/at_once", "fault")
    assert finding.channel == "termination/fell" and finding.values["length"] == 1
    assert "by the term fell" in finding.text and "m high and tilted by 0°" in finding.text


def test_a_robot_that_starts_upside_down():
    def reset(data, _old, _env, _rng):
        data.qpos[3:7] = 0, 1, 0, 0

    arrays = stool.rows(MODEL, reset, lambda data: abs(data.qpos[3]) < 0.5, steps=20)
    assert "tilted by 180°" in stool.found(MODEL, arrays)["termination/at_once"].text


def test_a_few_lucky_episodes_do_not_make_it_a_matter_of_some_envs():
    done = np.random.default_rng(0).random((120, 16)) < 0.9
    done[20:60, ::2] = False
    finding = stool.found(MODEL, standing() | {"done": done})["termination/at_once"]
    assert finding.severity == "fault" and finding.text.startswith("Episodes end at once")


def test_one_env_of_many_and_a_part_of_the_episodes():
    done = np.zeros((120, 16), bool)
    done[:, 5] = True
    (finding,) = stool.found(MODEL, standing() | {"done": done}).values()
    assert (finding.key, finding.severity, finding.env) == ("termination/at_once", "warning", 5)
    done = every(40)
    done[1:, ::2] |= done[:-1, ::2]
    assert (
        "of the episodes end at once"
        in next(iter(stool.found(MODEL, standing() | {"done": done}).values())).text
    )


@pytest.mark.parametrize("mean", [10, 25])
def test_falls_of_an_untrained_policy_are_a_note(mean):
    lengths = np.random.default_rng(0).gamma(6, mean / 6, (60, 16)).astype(int) + 1
    done = np.array([np.isin(np.arange(120), each) for each in lengths.cumsum(axis=0).T]).T
    assert list(stool.found(MODEL, standing() | {"done": done})) == NOTE


def test_a_rollout_that_stays_done_after_its_fall_is_a_note():
    done = np.broadcast_to(np.arange(120)[:, None] > 10 + np.arange(16), (120, 16))
    assert list(stool.found(MODEL, standing() | {"done": done})) == NOTE


@pytest.mark.parametrize("flag", ["success", "termination/success"])
@pytest.mark.parametrize("length", [2, 55])
def test_an_episode_that_ends_in_success_is_none(flag, length):
    ends = {"done": every(length), flag: every(length), "truncated": np.zeros((120, 16), bool)}
    assert stool.found(MODEL, standing() | ends) == {}


@pytest.mark.parametrize(("length", "severities"), [(3, ["fault"]), (20, ["warning"]), (50, [])])
def test_a_time_limit_of_a_few_steps(length, severities):
    found = stool.found(MODEL, standing() | {"truncated": every(length)}).values()
    assert [each.severity for each in found] == severities
    assert all(f"time limit is only {length} steps" in each.text for each in found)


@pytest.mark.parametrize(("degrees", "keys"), [(8, ["termination/tight_limit"]), (45, NOTE)])
def test_a_limit_of_the_tilt_at_which_nothing_has_fallen(degrees, keys):
    def shove(data, _old, _env, rng):
        data.qpos[2] += 0.2
        data.qvel[3] = np.radians(degrees) * rng.uniform(4, 7)

    def fails(data):
        return 2 * np.degrees(np.arccos(min(data.qpos[3], 1))) > degrees

    found = stool.found(MODEL, stool.rows(MODEL, shove, fails))
    assert list(found) == keys
    assert found[keys[0]].values.get("limit", degrees) == pytest.approx(degrees, abs=1)


def test_a_time_out_is_a_warning_only_where_truncated_is_recorded():
    arrays = standing() | {"done": every(55)}
    assert {each.severity for each in stool.found(MODEL, arrays).values()} == {"note"}
    assert stool.found(MODEL, arrays | {"truncated": every(55)}) == {}
    (finding,) = stool.found(MODEL, arrays | {"truncated": np.zeros((120, 16), bool)}).values()
    assert (finding.key, finding.severity) == ("termination/time_out", "warning")
    assert finding.values == {"length": 55}


def test_envs_that_are_alike_and_fall_in_the_same_step_are_a_note():
    arrays = {"qpos": np.tile(MODEL.qpos0, (120, 16, 1)), "done": every(55)}
    assert list(stool.found(MODEL, arrays | {"truncated": np.zeros((120, 16), bool)})) == NOTE


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_runs_curves_show_a_time_out_that_its_clips_lack(tmp_path, is_marked):
    done = np.broadcast_to(np.arange(300)[:, None] % 100 == 69, (300, 16))
    arrays = standing(300) | {"done": done, "truncated": done & is_marked}
    found = logged(tmp_path, arrays, log_every=100)
    assert list(found) == ["termination/time_out"] * (not is_marked)
    assert all((f.severity, f.values["length"]) == ("warning", 100) for f in found.values())


@pytest.mark.parametrize(
    ("flag", "is_finite", "count"), [(False, False, 1), (True, False, 0), (False, True, 0)]
)
def test_mjlabs_missing_flag_shows_before_any_episode_has_ended(tmp_path, flag, is_finite, count):
    term = {"func": "mjlab.envs.mdp.terminations.time_out", "time_out": flag}
    settings = {"terminations": {"limit": term}, "is_finite_horizon": is_finite}
    found = logged(tmp_path, standing(10), settings).values()
    assert ["terminations.limit has time_out=False" in each.text for each in found] == [
        True
    ] * count


def test_a_run_has_one_finding_for_episodes_of_one_step(tmp_path):
    arrays = standing(60) | {"done": every(1, 60), "termination/fell": every(1, 60)}
    (finding,) = logged(tmp_path, arrays, log_every=30).values()
    assert finding.severity == "fault" and "by the term fell" in finding.text


def test_the_curves_show_it_when_the_clips_are_gone(tmp_path):
    logged(tmp_path, standing(60) | {"done": every(1, 60)}, log_every=30)
    for clip in (tmp_path / "clips").iterdir():
        clip.unlink()
    assert bs.Run(tmp_path).explain()[0].key == "termination/at_once"


def test_episodes_are_counted_by_reason_and_running_out_of_steps_is_no_finding():
    arrays = healthy()
    done, truncated, fell, stuck = arrays["done"], *np.zeros((3, STEPS, ENVS), bool)
    done[99] = truncated[99] = True
    arrays |= {"truncated": truncated, "termination": {"fell": fell, "stuck": stuck}}
    assert explained(arrays) == []
    fell[[30, 50], [6, 2]] = stuck[10, 1] = True
    done |= fell | stuck
    (finding,) = explained(arrays)
    # The later fall has a whole second before it.
    assert place(finding)[:4] == ("termination", 2, 50, "termination/fell")
    assert finding.severity == "note" and finding.values["episodes/fell"] == 2
    assert "43 episodes" in finding.text and "40 out of steps, 2 fell, 1 stuck" in finding.text


def test_a_stretch_in_which_envs_trip_at_any_age_is_a_note():
    done = np.random.default_rng(0).random((120, 16)) < 0.3
    done[40:] = False
    assert list(stool.found(MODEL, standing() | {"done": done})) == NOTE
