"""The tuning half's cases in Playground's tasks."""

import jax
import jax.numpy as jnp
import numpy as np

from batchstudio.rl.tasks.arm import Arm
from batchstudio.rl.tasks.cartpole import Cartpole
from batchstudio.rl.tasks.quadruped import Quadruped
from tests.faults import measures, policies
from tests.faults.cases import Cases, measured
from tests.faults.playground_runs import (
    GO1,
    built_in,
    change_result,
    edit_model,
    load,
    load_hand,
    run,
    scripted,
    trained,
)

CASES = Cases()
MESHES, TRAINED = ("menagerie",), ("menagerie", "policies")
# In Go1's observation.
LAST_ACTION, COMMAND = slice(33, 45), slice(45, 48)
SHORT = {"steps": 240, "clip": 120, "envs": 16}
WEIGHT = "reward_config.scales."


@CASES.healthy(TRAINED)
def playground_go1_trained(site):
    """Playground's Go1 with its shipped policy, sampled as in training."""
    run(site, load(site, GO1), trained(site), steps=1250)


@CASES.healthy(MESHES)
def playground_go1_untrained(site):
    """Playground's Go1 with Brax's untrained policy."""
    run(site, load(site, GO1))


@CASES.healthy(MESHES)
def playground_leap_untrained(site):
    """Playground's LEAP hand, turning a cube about one axis, with Brax's untrained policy."""
    run(site, load_hand(site, "LeapCubeRotateZAxis"), **SHORT)


@CASES.healthy(MESHES)
def playground_panda_untrained(site):
    """Playground's Panda, picking up a cube, with Brax's untrained policy."""
    run(site, load(site, "PandaPickCube"), envs=16)


@CASES.healthy()
def playground_cheetah_untrained(site):
    """The control suite's cheetah, with Brax's untrained policy."""
    run(site, load(site, "CheetahRun"))


@CASES.healthy()
def playground_walker_untrained(site):
    """The control suite's walker, with Brax's untrained policy."""
    run(site, load(site, "WalkerWalk"))


@CASES.healthy(quick=True)
def built_in_quadruped_scripted(site):
    """The built-in quadruped with its scripted trot, shoves and randomiser."""
    task = built_in(Quadruped)
    run(site, task, scripted(task))


@CASES.healthy(quick=True)
def built_in_cartpole_scripted(site):
    """The built-in cartpole with its own controller."""
    task = built_in(Cartpole)
    run(site, task, scripted(task), steps=750)


@CASES.healthy(quick=True)
def built_in_arm_scripted(site):
    """The built-in arm with muscles, and its own controller."""
    task = built_in(Arm)
    run(site, task, scripted(task), steps=750)


@CASES.healthy(TRAINED)
def playground_go1_learning(site):
    """Go1's shipped policy emerges from noise, as if it were being learnt."""
    policy, noise = trained(site), policies.untrained(12, squash=True)

    def improving(obs, step):
        share = min(step / 1200, 1)
        return share * policy(obs, step) + (1 - share) * noise(obs, step)

    run(site, load(site, GO1), improving, steps=1500)


def with_command(policy, change):
    """Returns a policy for Go1 that acts as if it had been given `change(command)`."""

    def act(obs, step):
        obs = obs.copy()
        obs[:, COMMAND] = change(obs[:, COMMAND])
        return policy(obs, step)

    return act


def gain_of(rows, axis):
    return measures.gain(rows["command"][..., axis], measures.base_velocity(rows)[..., axis])


def feet_of(rows):
    feet = [rows["model"].geom(name).id for name in ("FR", "FL", "RR", "RL")]
    return rows["geom_xpos"][:, :, feet]


@CASES.fault("observation", slice(21, 33), slice(5, 6), naming=r"vel|gyro|\b(5|21)\b", needs=MESHES)
def observation_is_zero(site, part):
    """The joints' velocities, or the gyro's z, are read from a buffer that nothing fills."""
    task = load(site, GO1)
    change_result(task, "_get_obs", lambda obs, *_: obs | {"state": obs["state"].at[part].set(0)})
    return measured("its spread", run(site, task)["obs"][..., part].std(), below=1e-9)


@CASES.fault("observation", blatant=3.0, mild=1.0, naming="pos|angle|joint", needs=MESHES)
def joint_noise_too_large(site, noise):
    """The noise of the joints' angles was meant in degrees."""
    rows = run(site, load(site, GO1, {"noise_config.scales.joint_pos": noise}), **SHORT)
    angles = rows["qpos"][:-1, :, 7:]
    ratio = (rows["obs"][1:, :, 9:21] - angles).std(axis=0).mean() / angles.std(axis=0).mean()
    return measured("noise over signal", ratio, above=2)


@CASES.fault("command", blatant=0.0, mild=0.01, needs=MESHES)
def command_range_is_zero(site, scale):
    """The commands' amplitudes were left at 0, or divided by 100."""
    amplitudes = [scale * each for each in (1.5, 0.8, 1.2)]
    rows = run(site, load(site, GO1, {"command_config.a": amplitudes}), **SHORT)
    return measured("the largest command", np.abs(rows["command"]).max(), below=0.02)


@CASES.fault("saturation", blatant=10.0, mild=3.0, naming="scale", needs=MESHES)
def action_scale_too_large(site, scale):
    """The action scale is that of a task whose actions are torques."""
    rows = run(site, load(site, GO1, {"action_scale": scale}), **SHORT)
    return measured("share of targets outside the range", measures.targets_outside(rows), 0.4)


@CASES.fault("chatter", blatant=10000.0, mild=3500.0, naming="gain|kp|stiff", needs=MESHES)
def stiffness_too_high(site, stiffness):
    """Kp is too high for the timestep, so the joints ring."""
    rows = run(
        site, load(site, GO1, {"Kp": stiffness}), lambda obs, _: np.zeros((len(obs), 12)), **SHORT
    )
    return measured("the joints' rad/s under a constant target", rows["qvel"][..., 6:].std(), 1)


@CASES.fault("saturation", blatant=0.04, mild=0.12, needs=MESHES)
def torque_limit_too_low(site, share):
    """The torque limits are those of the motors, without their gears."""
    task = load(site, GO1)
    edit_model(task, lambda model: model.actuator_forcerange.__imul__(share))
    force = np.abs(run(site, task, **SHORT)["actuator_force"])
    is_at_limit = force > 0.99 * task.mj_model.actuator_forcerange[:, 1]
    return measured("share of torques at their limit", is_at_limit.mean(), above=0.6)


@CASES.fault("randomisation", 0.0, 0.08, naming="identical|same|alike|cop", needs=TRAINED)
def one_key_for_all_envs(site, action_noise):
    """The random key is broadcast and not split. The actions may still be sampled."""
    keys = jnp.tile(jax.random.PRNGKey(3), (24, 1))
    rows = run(
        site, load(site, GO1), trained(site, std=action_noise), steps=300, clip=150, keys=keys
    )
    return measured(
        "the commands' spread over the envs", np.ptp(rows["command"], 1).max(), below=1e-9
    )


@CASES.fault("reward", blatant=1e-5, mild=4e-3, naming="pose", needs=TRAINED)
def bonus_kernel_too_narrow(site, width):
    """The kernel of the bonus for the pose is so narrow that it pays next to nothing."""
    task = load(site, GO1)
    change_result(task, "_reward_pose", lambda bonus, _: bonus ** (1 / width))
    paid = run(site, task, trained(site), **SHORT)["reward/pose"].mean() / 0.5
    return measured("share of its weight that it pays", paid, below=0.005)


@CASES.fault("reward", blatant=-0.2, mild=-0.025, naming="clip|exactly 0", needs=TRAINED)
def total_clipped_to_zero(site, weight):
    """The penalty on torques outweighs the bonuses, and the task clips the total at 0."""
    rows = run(site, load(site, GO1, {WEIGHT + "torques": weight}), trained(site), **SHORT)
    return measured("share of rewards that are 0", (rows["reward"] == 0).mean(), above=0.6)


@CASES.fault("command", blatant=0.0, mild=0.3, needs=TRAINED)
def stands_still(site, share):
    """The policy has learnt to stand, or to creep, whatever the command."""
    rows = run(site, load(site, GO1), with_command(trained(site), lambda given: share * given))
    return measured("share of the forward command", gain_of(rows, 0), below=0.35)


@CASES.fault("command", blatant=0.0, mild=0.3, naming="turn|yaw", needs=TRAINED)
def ignores_turning(site, share):
    """The policy follows the linear commands, but hardly turns."""
    policy = with_command(trained(site), lambda given: given * [1, 1, share])
    return measured("share of the turn", gain_of(run(site, load(site, GO1), policy), 2), below=0.35)


@CASES.fault("command", blatant=0.7, mild=0.3, naming=r"zero|rest|stand|\b0\b", needs=TRAINED)
def walks_at_zero_command(site, speed):
    """The policy walks forward when it is told to stand."""

    def never_zero(given):
        return np.where(given.any(axis=1, keepdims=True), given, [speed, 0, 0])

    task = load(site, GO1, {"command_config.b": [0.5, 0.25, 0.4]})
    rows = run(site, task, with_command(trained(site), never_zero), steps=750)
    forward = measures.base_velocity(rows)[~rows["command"].any(axis=2)][:, 0]
    return measured("m/s at a zero command", np.median(forward), above=0.15)


@CASES.fault("gait", blatant=0.06, mild=0.15, naming="sli[pd]|skat", needs=TRAINED)
def skates_on_ice(site, friction):
    """The floor's friction was left far too low, and the feet slide."""
    task = load(site, GO1)
    edit_model(task, lambda model: model.geom_friction[0].put(0, friction))
    task.randomise = None
    slip = measures.slip(feet_of(run(site, task, trained(site))), 0.023).mean()
    return measured("the median slip, in m/s", slip, above=0.15)


@CASES.fault("runaway", blatant=1.2, mild=1.04, naming="action", needs=TRAINED)
def action_feeds_on_itself(site, growth):
    """Late in the run, one env's action starts to grow through the last action that it observes."""
    policy = trained(site)

    def unstable(obs, step):
        action = policy(obs, step)
        if step >= 350:
            # The task shows the last action but one.
            action[7] = growth**2 * obs[7, LAST_ACTION] + 0.1 * action[7]
        return action

    task = load(site, GO1)
    change_result(task, "_get_termination", lambda fallen, _: fallen & False)
    peaks = np.abs(run(site, task, unstable)["action"]).max(axis=(0, 2))
    return measured("its peak over the median env's", peaks[7] / np.median(peaks), 50, 1e30)
