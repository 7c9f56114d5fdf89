"""The held-out half's cases in Playground's tasks. No threshold may be set on them."""

import jax.numpy as jnp
import numpy as np
from mujoco_playground import wrapper

from tests.faults import commands, measures, policies
from tests.faults.cases import Cases, measured
from tests.faults.playground_runs import GO1, change_result, load, load_hand, run, trained

CASES = Cases()
MESHES, TRAINED = ("menagerie",), ("menagerie", "policies")
SPOT, G1 = "SpotFlatTerrainJoystick", "G1JoystickFlatTerrain"
WEIGHT = "reward_config.scales."
SHORT = {"steps": 240, "clip": 120, "envs": 16}


@CASES.healthy(MESHES)
def playground_g1_untrained(site):
    """Playground's G1 with Brax's untrained policy."""
    run(site, load(site, G1), **SHORT)


@CASES.healthy(TRAINED)
def playground_go1_rough_pushed(site):
    """Go1's shipped policy on rough ground, with the task's own pushes."""
    task = load(site, "Go1JoystickRoughTerrain", {"pert_config.enable": True})
    rows = run(site, task, trained(site), envs=16)
    return measured("share of the forward command", gain_of(rows, 0), above=0.6)


@CASES.healthy(TRAINED)
def playground_leap_trained(site):
    """Playground's LEAP hand, reorienting a cube with its shipped policy."""
    run(site, load_hand(site, "LeapCubeReorient"), trained(site, "leap_reorient", 0.05), **SHORT)


@CASES.healthy(MESHES)
def playground_spot_untrained(site):
    """Playground's Spot with Brax's untrained policy."""
    run(site, load(site, SPOT))


@CASES.healthy(MESHES)
def playground_aloha_untrained(site):
    """Playground's two ALOHA arms with Brax's untrained policy."""
    run(site, load(site, "AlohaHandOver"), **SHORT)


@CASES.healthy()
def playground_humanoid_untrained(site):
    """The control suite's humanoid, with Brax's untrained policy."""
    run(site, load(site, "HumanoidWalk"), envs=16)


@CASES.healthy()
def playground_hopper_untrained(site):
    """The control suite's hopper, with Brax's untrained policy."""
    run(site, load(site, "HopperHop"), envs=16)


@CASES.healthy()
def playground_pendulum_bang_bang(site):
    """The control suite's pendulum, swung up with nothing but full torque either way."""

    def pumps(obs, step):
        up, side, rate = obs[:, 0], obs[:, 1], obs[:, 2]
        is_short = 0.5 * 0.251 * rate**2 + 4.905 * (up - 1) < 0
        swing = np.where(is_short, rate, -rate)
        return np.where(np.where(up > 0.95, -5 * side - rate, swing) > 0, 1.0, -1.0)[:, None]

    run(site, load(site, "PendulumSwingup"), pumps, steps=750)


@CASES.healthy()
def brax_cartpole_training(site):
    """Brax's PPO on Playground's CartpoleBalance, under `batchstudio run`."""
    script = commands.ROOT / "examples" / "train_cartpole.py"
    commands.run(site, [str(script), str(site.checkpoints), "--steps", "1000000"], log_every=250)


def gain_of(rows, axis):
    return measures.gain(rows["command"][..., axis], measures.base_velocity(rows)[..., axis])


@CASES.fault("termination", blatant=0.6, mild=0.455, needs=MESHES)
def height_limit_of_a_taller_robot(site, height):
    """An episode ends below a height that this robot barely has, or does not have, as it stands."""
    task = load(site, SPOT)
    change_result(task, "_get_termination", lambda fallen, data: fallen | (data.qpos[2] < height))
    rows = run(site, task, **SHORT)
    return measured("steps in an episode", measures.episode_length(rows), below=15)


@CASES.fault("termination", 3.0, 7.0, naming="time.?out|time limit", needs=TRAINED)
def task_ends_on_its_own_clock(site, seconds):
    """The task sets `done` when its time is up, so Brax takes that for a failure."""
    task = load(
        site, GO1, {"pert_config.enable": seconds > 5, "pert_config.velocity_kick": [2.0, 6.0]}
    )
    change_result(
        task, "_get_termination", lambda fallen, data: fallen | (data.time > seconds - 0.01)
    )
    rows = run(site, task, trained(site), steps=750)
    return measured(
        "failures with the robot upright",
        (rows["failed"] & (rows["qpos"][..., 2] > 0.22)).sum(),
        15,
    )


@CASES.fault("reset", blatant=0.27, mild=0.38, naming="terrain|ground|floor", needs=MESHES)
def keyframe_too_low(site, height):
    """Spot's keyframe has the height of a smaller robot."""
    task = load(site, SPOT, {"episode_length": 100})
    task._init_q = task._init_q.at[2].set(height)
    run(site, task, **SHORT)
    return measured(
        "the depth at a reset, in m", measures.depths(task.mj_model, [task._init_q])[0], 0.04
    )


@CASES.fault("reset", blatant=slice(None), mild=slice(3, 6), naming="veloc|qvel")
def auto_reset_keeps_velocities(site, kept):
    """An auto-reset of the user's restores the cheetah's pose, but not all of its velocities."""

    class AutoReset(wrapper.Wrapper):
        def reset(self, rng):
            state = self.env.reset(rng)
            return state.replace(info=state.info | {"first": (state.data, state.obs)})

        def step(self, state, action):
            steps = jnp.where(state.done, 0, state.info["steps"])
            state = state.replace(done=0 * state.done, info=state.info | {"steps": steps})
            state = self.env.step(state, action)
            (first, obs), done, data = state.info["first"], state.done[:, None], state.data
            velocity = first.qvel.at[:, kept].set(data.qvel[:, kept])
            data = data.replace(
                qpos=jnp.where(done, first.qpos, data.qpos),
                qvel=jnp.where(done, velocity, data.qvel),
            )
            return state.replace(data=data, obs=jnp.where(done, obs, state.obs))

    def wrap(task, **options):
        return AutoReset(wrapper.wrap_for_brax_training(task, **options).env)

    task = load(site, "CheetahRun", {"episode_length": 90})
    rows = run(site, task, wrap=wrap, watch=lambda state: {"next": state.data.qvel})
    last, first = (rows[name][rows["timed_out"]][:, 4] for name in ("qvel", "next"))
    return measured("correlation across a reset", np.corrcoef(last, first)[0, 1], above=0.99)


@CASES.fault("reset", blatant=(2, 5, 11), mild=(5,), naming="NaN", needs=MESHES)
def nan_stays_in_info(site, envs):
    """One NaN action gets into Spot's `info`, which the auto-reset does not clear."""
    task, noise = load(site, SPOT), policies.untrained(12, squash=True)
    change_result(
        task, "_get_termination", lambda fallen, data: fallen | jnp.isnan(data.ctrl).any()
    )

    def act(obs, step):
        # A network gives NaN for any NaN that it is given.
        action = noise(obs, step) + 0 * obs.sum(axis=1, keepdims=True)
        if step == 150:
            action[list(envs)] = np.nan
        return action

    rows = run(site, task, act, **SHORT)
    return measured("its episodes that end after that", rows["failed"][152:, 5].sum(), above=10)


@CASES.fault("observation", blatant=1000.0, mild=100.0, needs=MESHES)
def positions_in_millimetres(site, scale):
    """The gripper's position is observed in millimetres or centimetres, and nothing normalises it."""
    task = load(site, "PandaPickCube")
    first = task.mj_model.nq + task.mj_model.nv
    change_result(task, "_get_obs", lambda obs, *_: obs.at[first : first + 3].multiply(scale))
    sizes = np.abs(run(site, task, **SHORT)["obs"]).mean(axis=(0, 1))
    return measured("its size over the median input's", sizes[first] / np.median(sizes), above=100)


@CASES.fault("saturation", blatant=0.0003, mild=0.003, naming="scale|action", needs=MESHES)
def action_scale_applied_twice(site, scale):
    """Spot's action scale has slipped by two or three decimal places."""
    rows = run(site, load(site, SPOT, {"action_scale": scale}), **SHORT)
    return measured("the targets' spread, in rad", rows["ctrl"].std(axis=0).mean(), below=0.005)


@CASES.fault("saturation chatter", blatant=3.0, mild=20.0, needs=MESHES)
def gains_of_a_lighter_robot(site, stiffness):
    """Spot has a Kp that cannot carry it, so it sinks to the ground."""
    rows = run(site, load(site, SPOT, {"Kp": stiffness}), **SHORT)
    error = np.abs(rows["ctrl"] - rows["qpos"][..., 7:])[..., 2::3].mean()
    return measured("the knees' distance from their targets, in rad", error, above=0.5)


@CASES.fault("reward", blatant=-0.02, mild=-0.001, naming="energy", needs=TRAINED)
def penalty_negated_twice(site, weight):
    """The cost of energy returns a negative number, and has a negative weight too."""
    task = load(site, GO1, {WEIGHT + "energy": weight})
    change_result(task, "_cost_energy", lambda cost, *_: -cost)
    return measured("what it pays", run(site, task, trained(site))["reward/energy"].mean(), above=0)


@CASES.fault("reward", blatant=1000.0, mild=100.0, naming="alive", needs=MESHES)
def alive_bonus_swamps(site, weight):
    """G1's bonus for being alive is so large that nothing else matters."""
    task = load(site, G1, {WEIGHT + "alive": weight})
    rows = run(site, task, **SHORT)
    terms = [name for name in rows if name.startswith("reward/")]
    return measured(
        "its size over the rest", measures.over_the_rest(rows, "reward/alive", terms), 10
    )
