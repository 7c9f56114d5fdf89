"""The learner's curves going wrong, and what a dip says of them and of a curriculum."""

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis import progress
from batchstudio.analysis.checks import examination, run_examination
from tests.support import logged

POINTS, EVERY = 12, 120
STEPS = POINTS * EVERY
FLAT, RISING = np.ones(POINTS), np.geomspace(0.03, 1, POINTS)


def trained(folder, table=None, pay=FLAT, settings=lambda _: {}, **curves):
    """Logs a run like RSL-RL's, in which each curve has one value for 5 iterations."""
    table = dict(table or logged.rows(STEPS))
    table["reward"] = table["reward"] * np.repeat(pay, EVERY)[:, None]
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT, log=folder, log_every=EVERY) as probe:
        probe.tag(settings={"agent": {"num_steps_per_env": 24}})
        for step in range(STEPS):
            if step % 24 == 0:
                saved = f"model_{max(step // 24 - 1, 0) // 10 * 10}.pt"
                probe.tag(train_step=step // 24, checkpoint=saved, settings=settings(step))
                probe.log_learner(**{name: each[step // EVERY] for name, each in curves.items()})
            probe.record({name: each[step] for name, each in table.items()})
    return bs.Run(folder)


def found_in(run):
    return examination.in_order(run_examination.of_run(run, None))


def then(level, *values):
    """Returns a curve that leaves its level at iteration 35, and keeps its last value."""
    return np.array([level] * 7 + [*values] + [values[-1]] * (5 - len(values)), float)


@pytest.mark.parametrize(
    ("curves", "topic", "severity"),
    [
        ({"action_std": then(0.8, 1.5, 3, 9)}, "action_std/explodes", "warning"),
        ({"action_std": then(0.8, 0.2, 0.03)}, "action_std/collapses", "warning"),
        ({"value_loss": then(0.1, 2, 50, 1e4)}, "value_loss/explodes", "warning"),
        ({"value_loss": then(0.1, 1e-9)}, "value_loss/collapses", "warning"),
        ({"value_loss": then(0.1, 100, 0.1)}, "value_loss/explodes", "note"),
        ({"kl": then(0.01, 5), "action_std": then(1, 0.001)}, "action_std/collapses", "warning"),
        ({"kl": then(0.01, 5)}, "kl/explodes", "warning"),
        ({"kl": then(0.01, np.nan), "policy_loss": then(0, np.nan)}, "not_finite", "fault"),
        (
            {"action_std": then(1, 1, np.nan), "value_loss": then(1, 1e9, np.inf)},
            "value_loss/explodes",
            "fault",
        ),
    ],
)
def test_a_failure_is_one_finding_with_its_start_and_checkpoint(tmp_path, curves, topic, severity):
    (found,) = found_in(trained(tmp_path, **curves))
    assert (found.topic, found.severity, found.step) == (topic, severity, 7 * EVERY)
    assert "between iteration 35 and iteration 39" in found.text
    assert found.values["checkpoint"] == "model_30.pt"


@pytest.mark.parametrize("gamma", [0.99, 1.03])
def test_a_discount_above_1_is_named_with_the_value_loss(tmp_path, gamma):
    run = trained(tmp_path, settings=lambda _: {"gamma": gamma}, value_loss=then(0.1, 2, 50, 1e4))
    assert ("The discount gamma is" in found_in(run)[0].text) == (gamma > 1)


@pytest.mark.parametrize(
    "curves",
    [
        {"action_std": np.geomspace(1, 0.03, POINTS), "value_loss": RISING**2},
        {"action_std": np.linspace(1, 1.8, POINTS), "value_loss": np.geomspace(1, 1e-8, POINTS)},
        {"value_loss": np.array([1] + [1e-4] * 10 + [0.5]), "kl": np.array([40] + [0.02] * 11)},
        {"value_loss": np.array([np.nan] + [1] * 11), "other_loss": FLAT * np.nan},
    ],
)
def test_the_curves_of_a_policy_that_learns_are_healthy(tmp_path, curves):
    assert found_in(trained(tmp_path, pay=RISING, **curves)) == []


def test_a_dip_is_the_symptom_of_a_learner_that_has_failed(tmp_path):
    (found,) = found_in(trained(tmp_path, pay=then(1, 0.2), action_std=then(0.5, 6)))
    assert found.kind == "learner" and "the mean reward fell" in found.text


def test_a_dip_names_a_large_update_its_iteration_and_the_checkpoint(tmp_path):
    (dip,) = found_in(trained(tmp_path, pay=then(1, 0.2), kl=then(0.01, 0.2, 0.01)))
    assert (dip.topic, dip.severity) == ("update/reward", "warning")
    for words in ("at iteration 35 (step 840)", "went from 0.01 to 0.2", "is model_30.pt"):
        assert words in dip.text


@pytest.mark.parametrize(
    ("pay", "is_scheduled", "severity"),
    [
        (then(1, 0.3, 1), True, "note"),
        (then(1, 0.78), True, "note"),
        (then(1, 0.3), True, "warning"),
        (then(1, 0.3, 1), False, "warning"),
    ],
)
def test_a_curriculums_step_is_a_note_unless_it_costs_much(tmp_path, pay, is_scheduled, severity):
    stages = {"curriculum": {"stages": [{"weight": -2.0}]}} if is_scheduled else {}

    def settings(step):
        return stages | {"rewards": {"slip": {"weight": -1.0 if step < 840 else -2.0}}}

    (dip,) = found_in(trained(tmp_path, pay=pay, settings=settings))
    assert dip.severity == severity and "At iteration 35" in dip.text
    assert "rewards.slip.weight" in dip.text and "from -1.0 to -2.0" in dip.text


@pytest.mark.parametrize("factor", [1, 3])
def test_a_dip_names_a_terrain_level_or_a_commands_range_only_if_it_grew(tmp_path, factor):
    table, grown = logged.rows(STEPS), np.repeat(then(1, factor), EVERY)[:, None]
    table["command"] = np.random.default_rng(0).uniform(-1, 1, (STEPS, logged.ENVS, 2))
    table["command"][..., 1] *= grown
    levels = np.broadcast_to(grown, table["reward"].shape)
    (wider,) = found_in(trained(tmp_path / "a", table, then(1, 0.3)))
    (harder,) = found_in(trained(tmp_path / "b", table | {"terrain_level": levels}, then(1, 0.3)))
    assert ("the range of command[" in wider.text) == (factor > 1)
    assert ("terrain_level went from 1 to 3" in harder.text) == (factor > 1)


def test_an_early_dip_of_a_policy_that_goes_on_to_learn_is_a_note(tmp_path):
    pay = np.array([1, 1, 1, 0.3, 1, 1, 1, 2, 3, 4, 5, 5])
    assert [each.severity for each in found_in(trained(tmp_path, pay=pay))] == ["note"]


@pytest.mark.parametrize(("kept", "severity"), [(0.7, "note"), (0.3, "warning")])
def test_a_shallow_dip_in_a_learners_first_iterations_is_a_note(tmp_path, kept, severity):
    (dip,) = found_in(trained(tmp_path, pay=then(1, kept, 1), action_std=FLAT))
    assert dip.severity == severity


def test_dips_that_recur_are_one_warning(tmp_path):
    table = logged.rows(2000, 32, dips=[range(n, n + 30) for n in range(300, 2000, 300)])
    first, *others = found_in(logged.log(tmp_path, table, 2.0))
    assert first.severity == "warning" and "There are 6 such dips" in first.text
    assert {each.severity for each in others} == {"note"}


@pytest.mark.parametrize(
    ("pay", "verdict"), [(RISING, "still"), (FLAT, "not"), (RISING[::-1], "not")]
)
def test_progress_has_the_trend_the_endings_and_the_pay(tmp_path, pay, verdict):
    state = progress.TrainingProgress.of(trained(tmp_path, pay=pay).reader.read())
    trend, endings, paid = state.lines().values()
    assert trend.startswith(f"{verdict} improving at iteration 59: reward per step")
    assert (endings, paid) == ("out of steps 100%", "speed 69%, alive 31%; charged nothing")
    assert state.trends["episode_length"].last == 40


def test_charges_alone_are_given_only_as_shares():
    state = progress.TrainingProgress(until="step 9", terms={"error": -0.3, "effort": -0.1})
    assert state.lines()["paid for"] == "nothing; charged for error 75%, effort 25%"


def test_a_step_is_given_in_the_trainers_words(tmp_path):
    counted = logged.eventful(tmp_path / "counted").reader.read()
    plain = logged.log(tmp_path / "plain", logged.rows(50)).reader.read()
    assert [progress.when(counted, step) for step in (7, 450)] == [
        "step 70 of training",
        "step 4,500 of training",
    ]
    assert (progress.when(plain, 20), progress.checkpoint_before(plain, 20)) == ("step 20", None)
    assert progress.TrainingProgress.of(plain).is_improving


def test_a_kl_that_stays_high_after_a_higher_first_epoch_has_exploded(tmp_path):
    (found,) = found_in(trained(tmp_path, kl=np.array([50.0] + [2.0] * (POINTS - 1))))
    assert found.topic == "kl/explodes" and "exploded to 2." in found.text


@pytest.mark.parametrize(("envs", "first"), [(slice(None), "learner"), (3, "runaway")])
def test_a_wild_update_explains_huge_actions_unless_they_are_one_envs(tmp_path, envs, first):
    table = logged.rows(STEPS)
    table["action"] = np.random.default_rng(0).normal(size=(STEPS, logged.ENVS, 1))
    table["action"][8 * EVERY - 10 :, envs] *= 1e7
    found = trained(tmp_path, table, kl=then(0.01, 5e4)).explain()
    kinds = [each.kind for each in found if each.severity != "note"]
    assert kinds[0] == first and kinds.count("runaway") == (first == "runaway")


def test_a_kl_that_began_high_is_no_failure_while_the_policy_learns(tmp_path):
    assert found_in(trained(tmp_path, pay=RISING, kl=np.geomspace(9, 1.5, POINTS))) == []


@pytest.mark.parametrize(("step", "more"), [(7 * EVERY + 5, []), (50, ["learner"])])
def test_a_nan_in_the_rows_explains_one_in_the_learner_right_after_it(tmp_path, step, more):
    table = logged.rows(STEPS)
    table["reward"][step, 3] = np.nan
    found = trained(tmp_path, table, value_loss=then(1, np.nan)).explain()
    assert [each.kind for each in found if each.severity != "note"] == ["not_finite", *more]
