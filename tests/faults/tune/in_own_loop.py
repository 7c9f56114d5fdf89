"""The tuning half's cases in a loop of one's own."""

import mujoco
import numpy as np

from tests.faults import measures
from tests.faults.cases import Cases, measured
from tests.faults.own_loop import LEGS, STANCE, Walker, run, spec, trot, with_legs

CASES = Cases()
SIX_LEGS = LEGS | {"ml": (0, 0.12, 0.5), "mr": (0, -0.12, 0)}


@CASES.healthy(quick=True)
def own_untrained(site):
    """A quadruped with N(0, 1) actions. Its mass and friction are drawn again at each reset."""
    run(site, Walker())


@CASES.healthy(quick=True)
def own_trot(site):
    """A quadruped with a scripted trot, which stands at a zero command."""
    rows = run(site, Walker(), trot(), steps=1500)
    gains = [measures.gain(rows["command"][..., k], rows["velocity"][..., k]) for k in range(3)]
    return measured("the worst axis's share of its command", min(gains), above=0.7)


@CASES.fault("reset", blatant=slice(0, 18), mild=slice(0, 3), naming="veloc|qvel", quick=True)
def velocity_not_reset(site, kept):
    """The reset writes the pose and leaves some or all of `qvel`."""

    class Forgetful(Walker):
        def reset_state(self, model, data, rng):
            velocity = data.qvel[kept].copy()
            super().reset_state(model, data, rng)
            data.qvel[kept] = velocity

    rows = run(site, Forgetful(episode_length=80), trot())
    ended = rows["done"][:-1]
    last, first = rows["qvel"][:-1][ended][:, 0], rows["reset_qvel"][1:][ended][:, 0]
    return measured("correlation across a reset", np.corrcoef(last, first)[0, 1], above=0.99)


@CASES.fault("reset", blatant=40, mild=200, naming="action", quick=True)
def last_action_not_reset(site, episode_length):
    """Actions are applied one step late, and the reset does not clear the one that is waiting."""

    class Forgetful(Walker):
        def targets(self, action):
            return super().targets(self.last_action)

        def reset_buffers(self, env):
            pass

    rows = run(site, Forgetful(episode_length=episode_length))
    first = rows["ctrl"][1:][rows["done"][:-1]] - STANCE
    return measured("an episode's first target, in rad from the stance", first.std(), above=0.2)


@CASES.fault("reset", blatant=(3, 9, 14, 20), mild=(9,), naming="NaN", quick=True)
def nan_in_a_filter(site, envs):
    """A sensor gives one NaN. The reset clears its filter by multiplying with 0, so it stays."""

    class Filtered(Walker):
        smooth = np.zeros((24, 3))

        def step(self, action):
            channels, reading = super().step(np.nan_to_num(action)), self.motion()[0]
            if self.steps == 290:
                reading[list(envs)] = np.nan
            self.smooth = 0.5 * self.smooth + 0.5 * reading
            return channels

        def reset_buffers(self, env):
            super().reset_buffers(env)
            self.smooth[env] *= 0

        def observe(self):
            return np.c_[super().observe(), self.smooth]

    rows = run(site, Filtered(episode_length=60))
    is_bad = np.isnan(rows["obs"]).any(axis=2) & (rows["age"] == 0)
    return measured("episodes that begin with a NaN", is_bad.sum(), above=2)


@CASES.fault("penetration", blatant=0.075, mild=0.04, naming="chassis|thigh", quick=True)
def thighs_in_the_chassis(site, radius):
    """The thighs' collision capsules are so thick that they always overlap the chassis."""
    edited = spec()
    edited.geom("chassis").conaffinity = 2
    for leg in ("fl", "fr", "hl", "hr"):
        geom = edited.body(f"thigh_{leg}").geoms[0]
        geom.name, geom.contype, geom.size[0] = f"thigh_{leg}", 2, radius
    rows = run(site, Walker(edited.compile()))
    found = measures.depths(rows["model"], rows["qpos"][::10, 0], ("chassis", "thigh_fl"))
    return measured("share of poses in which they overlap", (found > 0).mean(), above=0.95)


@CASES.fault("saturation", blatant=0.00044, mild=0.0044, naming="scale|action", quick=True)
def action_scale_too_small(site, scale):
    """The action scale was converted from degrees, though it was in radians."""
    rows = run(site, Walker(action_scale=scale))
    return measured("the targets' spread, in rad", rows["ctrl"].std(axis=0).mean(), below=0.005)


@CASES.fault("chatter", blatant=20.0, mild=11.0, quick=True)
def damping_gain_in_the_script(site, damping):
    """The servos' damping is computed explicitly, and is too high for the timestep."""
    model = spec().compile()
    model.actuator_biasprm[:, 2], model.dof_damping[6:] = -damping, 0.1
    walker = Walker(model)
    run(site, walker, trot())
    rates = []
    for _ in range(40):
        mujoco.mj_step(walker.models[0], walker.datas[0])
        rates.append(walker.datas[0].qvel[6:].copy())
    flips = (np.diff(np.sign(rates), axis=0) != 0).mean(axis=0).max()
    return measured("share of physics steps in which a joint turns round", flips, above=0.8)


@CASES.fault("randomisation", blatant=(0.8, 1.4), mild=(0.95, 1.05), naming="mass", quick=True)
def mass_compounds(site, scales):
    """Each reset scales the torso's current mass, and not its nominal one."""

    class Compounding(Walker):
        def randomise(self, model, rng):
            model.geom_friction[self.feet, 0] = rng.uniform(*self.settings.friction_range)
            model.body_mass[self.torso] *= rng.uniform(*self.settings.mass_range)

    walker = Compounding(mass_range=scales, episode_length=60)
    rows = run(site, walker, steps=750)
    mass, ended = rows["body_mass"][..., walker.torso], rows["done"][:-1]
    correlation = np.corrcoef(mass[:-1][ended], mass[1:][ended])[0, 1]
    return measured("the mass's correlation across a reset", correlation, above=0.8)


@CASES.fault("runaway reward", blatant=1e-7, mild=3e-4, naming="efficiency", quick=True)
def reward_divides_by_zero(site, power):
    """A bonus divides by the power, which one env once reads as almost 0."""

    class Efficient(Walker):
        def terms(self, action, fell):
            used = 10 + np.abs(self.gather("actuator_force") * self.gather("qvel")[:, 6:]).sum(1)
            used[5] = power if self.steps == 330 else used[5]
            return super().terms(action, fell) | {"efficiency": 1 / used}

    walker = Efficient()
    walker.settings.weights["efficiency"] = 1.0
    reward = np.abs(run(site, walker, trot())["reward"])
    return measured("the largest reward over the median", reward.max() / np.median(reward), 1000)


@CASES.fault("gait", blatant=0.0, mild=0.012, naming="_hl", quick=True)
def hind_foot_dragged(site, lift):
    """The policy barely lifts one hind foot."""
    rows = run(site, Walker(standing_share=0), trot(lift=[0.08, 0.08, lift, 0.08]))
    clearance = np.percentile(rows["feet"][..., 2] - 0.025, 90, axis=(0, 1))
    return measured(
        "its clearance over the others'", clearance[2] / clearance[[0, 1, 3]].mean(), below=0.35
    )


@CASES.fault("gait", blatant=0.17, mild=0.255, naming="_ml", quick=True)
def middle_leg_spared(site, height):
    """A hexapod's policy keeps one leg short, so that it seldom or never carries weight."""
    policy = trot(height=[0.28] * 4 + [height, 0.28], legs=SIX_LEGS)
    duty = (run(site, Walker(with_legs(SIX_LEGS)), policy)["feet"][..., 2] < 0.025).mean(
        axis=(0, 1)
    )
    return measured("its time on the ground over the others'", duty[4] / duty[:4].mean(), below=0.3)


@CASES.fault("dip", blatant=3.0, mild=1.7, naming="max_command")
def command_range_widened(site, speed):
    """A curriculum asks for speeds that the policy cannot reach, from step 1,000 on."""

    class Hurried(Walker):
        def curriculum(self):
            if self.steps == 1000:
                self.settings.max_command = (speed, speed / 2, 0.9)

    reward = run(site, Hurried(episode_length=100), trot(), steps=1750)["reward"]
    return measured(
        "the reward after over before", reward[1200:].mean() / reward[:1000].mean(), below=0.8
    )
