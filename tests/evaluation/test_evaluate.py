"""`evaluate`, against limits that physics gives and against a `Simulation` of the same envs."""

import json

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import known_tasks
from tests.support.known_tasks import G

pytestmark = pytest.mark.slow


def evaluate(task, **options):
    return bs.evaluate(task, **{"backend": "mujoco", "num_envs": 32} | options)


def is_between(limit, value, tolerance):
    low, high = sorted((limit["holds"], limit["fails"]))
    return low - tolerance <= value <= high + tolerance and high - low < 0.1 * value


@pytest.fixture(scope="module")
def slope(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slope") / "report"
    return evaluate(known_tasks.Slope(), out=folder, seconds=3)


def test_a_block_slides_at_the_tangent_of_its_slope_whatever_its_mass(slope):
    assert is_between(slope["limits"]["friction"], 0.3, 0.005)
    assert slope["limits"]["friction"]["trained"] == pytest.approx([0.8, 0.8])
    assert (slope["limits"]["mass"]["fails"], slope["limits"]["mass"]["clip"]) == (None, None)
    assert slope["failure_rate"] == 0 and slope["intervals"]["failure_rate"][1] == pytest.approx(
        0.107, abs=1e-3
    )


def test_what_does_not_apply_is_left_out(slope):
    assert list(slope["limits"]) == ["friction", "mass", "push"]
    absent = "success_rate", "tracking", "feet", "actuators", "power", "relies_on", "checkpoints"
    assert not slope.keys() & {*absent}


def test_a_clip_has_the_mildest_failure_with_its_own_model_and_its_push(slope):
    assert json.loads((slope.folder / "report.json").read_text()) == slope.to_json()
    friction, push = (slope["limits"][name] for name in ("friction", "push"))
    clip = bs.open(slope.folder / friction["clip"])
    assert [hit.step for hit in clip.failures()] == [clip.steps[-1]]
    assert clip.frame(0).model.geom("block").friction[0] == pytest.approx(friction["fails"])
    kicks = np.linalg.norm(bs.open(slope.folder / push["clip"]).read("qvel_push"), axis=2)
    assert kicks.sum() == pytest.approx(push["fails"])
    # Straight down the slope, friction stops the block within 0.1 m from 1 m/s. Across, it takes more.
    assert 1.0 < push["fails"] < 1.7


@pytest.mark.parametrize("backend", ["mujoco", "mjx"])
def test_a_controller_fails_at_its_delay_margin_and_its_gain_margin(backend):
    options = {"policy": known_tasks.pull_back, "backend": backend, "seconds": 10}
    found = evaluate(known_tasks.Creeper(), conditions="delay,high_gain", **options)
    delay = found["limits"]["delay"]
    assert (delay["holds"], delay["fails"]) == (0.06, 0.08)
    assert is_between(found["limits"]["high_gain"], 2 / 0.4, 0.03)


@pytest.fixture(scope="module")
def lift():
    wished = ["mass", "gain", "friction", "opt.gravity[2]=-10:-50", "body_mass[load]*=1:5"]
    return evaluate(known_tasks.Lift(), policy=known_tasks.hold, conditions=wished, seconds=4)


def test_a_lift_drops_what_its_motor_cannot_carry(lift):
    limits = lift["limits"]
    assert is_between(limits["mass"], 30 / G - 1, 0.05)
    assert is_between(limits["gain"], G / 30, 0.01)
    assert is_between(limits["body_mass[load]"], 30 / G, 0.05)
    assert -31 < limits["opt.gravity[2]"]["fails"] < -29
    assert limits["mass"]["trained"] == pytest.approx([-0.1, 0.2], abs=0.01)
    assert "friction was left out" in lift["notes"][0]
    assert limits["mass"]["way"] == "episode ended" and "no better" not in lift["verdict"]


def test_the_load_is_the_weight_and_only_what_is_read_is_relied_on(lift):
    assert lift["actuators"]["winch"] == pytest.approx({"rms": G, "peak": G, "saturated": 0}, 1e-3)
    assert lift["power"] < 1e-3 and lift["relies_on"]["unread"] == 0


def test_the_load_and_the_power_are_what_a_joints_own_limit_lets_through():
    class Limited(known_tasks.Creeper):
        xml = known_tasks.Creeper.xml.replace(
            'damping="1"', 'damping="1" actuatorfrcrange="-.5 .5"'
        )

    found = evaluate(Limited(), policy=lambda obs, rng: np.full(1, 3.0), conditions=[], seconds=1)
    assert found["actuators"]["drive"] == pytest.approx({"rms": 0.5, "peak": 0.5, "saturated": 1})
    assert found["power"] == pytest.approx(0.5 * 0.5, rel=0.03) and "limits" not in found


def test_a_task_that_never_ends_fails_by_its_reward():
    options = {"policy": known_tasks.hold, "conditions": "mass", "seconds": 4}
    found = evaluate(known_tasks.EndlessLift(), **options)
    assert is_between(found["limits"]["mass"], 30 / G - 1, 0.05)
    assert "actions of 0" in found["standard"] and found["failure_rate"] == 0
    assert found["limits"]["mass"]["way"] == "reward lost" and "no better" not in found["verdict"]


def test_a_policy_in_free_fall_is_not_said_to_survive():
    found = evaluate(known_tasks.EndlessLift(), policy="zero", conditions="mass", seconds=1)
    assert (found["limits"]["mass"]["holds"], found["limits"]["mass"]["fails"]) == (None, None)
    assert "no better than actions of 0" in found["verdict"] and "survives" not in found["verdict"]


def test_a_success_that_comes_after_the_seconds_of_a_trial_counts():
    class Climb(known_tasks.EndlessLift):
        episode_length = 400

        def state(self, data):
            return super().state(data)._replace(metrics={"success": data.qpos[0] > 0.2})

    def climb(obs, rng):
        return (G + 90 * (0.1 - obs["speed"]))[None]

    found = evaluate(Climb(), policy=climb, conditions="mass=0:2", seconds=1)
    # At 0.05 m/s, it just gets there in time. The added weight takes its speed down to that.
    assert is_between(found["limits"]["mass"], 90 * 0.05 / G, 0.02)
    assert (found["limits"]["mass"]["way"], found["trial_seconds"]) == ("no success", 4)


def test_a_term_that_it_needs_costs_the_reward_and_one_compile_serves_all(caplog):
    with jax.log_compiles():
        found = evaluate("cartpole", seconds=2, conditions="noise,push")
    assert sum("Compiling jit(_advance)" in each for each in caplog.messages) == 1
    assert found["relies_on"]["angle"] > 0.2 and "angle" in found["verdict"]
    assert 0 < found["limits"]["noise"]["holds"] < found["limits"]["noise"]["fails"]


@pytest.mark.parametrize("backend", ["mjx", "warp"])
def test_its_own_conditions_are_those_of_a_simulation(backend):
    options = {"backend": backend, "num_envs": 8, "policy": "zero", "episode_length": 40}
    found = bs.evaluate("cartpole", conditions="mass", seconds=0.2, **options)
    sim = bs.Simulation("cartpole", **options)
    sim.step(40)
    first = {each.env: each for each in reversed(sim.history.episodes())}
    returns = [first[env].total_reward for env in range(8)]
    assert found["episodes"]["return"] == pytest.approx(returns, rel=1e-4)
    assert found["failure_rate"] == len(sim.history.failures()) / 8 > 0.5
    assert "limits say little" in found["verdict"]


@pytest.fixture(scope="module")
def trot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trot") / "report"
    return evaluate("quadruped", out=folder, conditions="push=2:8", seconds=4)


def test_a_trot_follows_its_commands_and_its_feet_carry_its_weight(trot):
    assert list(trot["tracking"]) == ["forward", "left", "turn"]
    for axis in trot["tracking"].values():
        assert 0.7 < axis["gain"] < 1.3 and len(axis["commands"]) >= 5
    weight = G * bs.open(trot.folder / trot["clip"]).frame(0).model.body_mass.sum()
    assert list(trot["feet"]) == ["foot_fl", "foot_fr", "foot_hl", "foot_hr"]
    for name, foot in trot["feet"].items():
        assert 0.4 < foot["duty"] < 0.7 and 0.02 < foot["clearance"] < 0.08
        assert weight / 2 < foot["peak_force"] < 3 * weight
        stance = np.diff(trot["footfall"]["stances"][name]).sum() / trot["footfall"]["seconds"]
        assert stance == pytest.approx(foot["duty"], abs=0.15)
    assert len(trot["actuators"]) == 12 and trot["power"] > 1


def test_the_page_has_the_verdict_the_plots_and_the_clips_and_can_be_written_again(trot, tmp_path):
    text = (trot.folder / "index.html").read_text()
    assert "<title>Evaluation in quadruped</title>" in text and "Viser</title>" not in text
    for part in ("Footfalls at", "envs that survive (%)", "command (m/s)", "<iframe", "foot_hr"):
        assert part in text
    assert cli.main(["render", str(trot.folder), "--out", str(tmp_path / "a.html")]) == 0
    assert "<iframe" in (tmp_path / "a.html").read_text()


def test_two_reports_are_compared(trot, slope, lift, capsys):
    assert cli.main(["compare", str(trot.folder), str(trot.folder), "--json"]) == 0
    same = json.loads(capsys.readouterr().out)
    assert same["is_paired"] and same["mean_return"]["difference"] == 0
    assert not same["failure_rate"]["is_clear"] and same["limits"]["push"]["fails"][0]
    assert "not paired" in str(bs.compare(slope, lift))
    with pytest.raises(bs.Error, match="two reports"):
        bs.compare(trot, bs.open(trot.folder / trot["clip"]))


@pytest.mark.parametrize(
    ("wished", "message"),
    [
        ("dof_dampin=1:2", "Did you mean 'dof_damping'"),
        ("dof_damping[rial]=1:2", "Did you mean 'rail'"),
        ("dof_damping[7]=1:2", "has the shape"),
        ("jnt_type=1:2", "no field of real numbers"),
        ("delay=0:40", "in seconds"),
        ("delay=0:0.004", "must reach 0.01 s"),
        ("mass=0:-1", "no mass"),
        ("body_inertia*=1:0", "no mass or inertia"),
        ("body_mass*=1:4,body_mass+=0:3", "given twice"),
    ],
)
def test_a_condition_that_the_model_lacks_is_refused_before_any_compile(wished, message):
    with pytest.raises(bs.Error, match=message):
        evaluate(known_tasks.Lift(), conditions=wished)
