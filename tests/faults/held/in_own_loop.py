"""The held-out half's cases in a loop of one's own. No threshold may be set on them."""

import mujoco
import numpy as np

from tests.faults import measures, policies
from tests.faults.cases import Cases, measured
from tests.faults.own_loop import COMMAND, LAST_ACTION, LEGS, Walker, run, spec, trot, with_legs

CASES = Cases()
EIGHT_LEGS = LEGS | {"al": (0.07, 0.16, 0.5), "ar": (0.07, -0.16, 0)}
EIGHT_LEGS |= {"bl": (-0.07, 0.16, 0), "br": (-0.07, -0.16, 0.5)}


@CASES.healthy()
def own_trot_with_falls(site):
    """A scripted trot that hard pushes now and then bring down."""
    rows = run(site, Walker(push_speed=1.6, episode_length=300), trot(), steps=1250)
    return measured(
        "share of episodes that fall", rows["fell"].sum() / rows["done"].sum(), 0.01, 0.5
    )


@CASES.fault("reset", blatant=0.9, mild=0.5, naming="action|ctrl|target")
def action_filter_not_reset(site, memory):
    """The targets pass through a low-pass filter, whose state the reset does not clear."""

    class Smoothed(Walker):
        smooth = 0.0

        def targets(self, action):
            self.smooth = memory * self.smooth + (1 - memory) * action
            return super().targets(self.smooth)

    rows = run(site, Smoothed(episode_length=70), trot())
    ended = rows["done"][:-1]
    last, first = rows["ctrl"][:-1][ended][:, 2], rows["ctrl"][1:][ended][:, 2]
    return measured("a target's correlation across a reset", np.corrcoef(last, first)[0, 1], 0.5)


@CASES.fault("penetration", blatant=0.16, mild=0.1, naming="battery")
def battery_overlaps_the_thighs(site, half_width):
    """A battery was added to the torso as a colliding box, and the hind thighs are inside it."""
    edited = spec()
    box = {"type": mujoco.mjtGeom.mjGEOM_BOX, "pos": [-0.2, 0, 0], "size": [0.06, half_width, 0.04]}
    edited.body("torso").add_geom(name="battery", mass=0.5, contype=0, conaffinity=2, **box)
    for leg in ("hl", "hr"):
        geom = edited.body(f"thigh_{leg}").geoms[0]
        geom.name, geom.contype = f"thigh_{leg}", 2
    rows = run(site, Walker(edited.compile()), trot())
    found = measures.depths(rows["model"], rows["qpos"][::10, 0], ("battery", "thigh_hl"))
    return measured("share of poses in which they overlap", (found > 0).mean(), above=0.95)


@CASES.fault("chatter", blatant=0.0, mild=0.002, naming="knee")
def knees_without_armature(site, armature):
    """The knees have lost their armature, so the same gains shake the light shins."""
    model = spec().compile()
    knees = np.arange(2, 12, 3)
    model.dof_armature[6 + knees], model.dof_damping[6 + knees] = armature, 0
    model.actuator_biasprm[knees, 2] = -2.5
    walker = Walker(model)
    run(site, walker)
    rates = []
    for _ in range(40):
        for model, data in zip(walker.models, walker.datas, strict=True):
            mujoco.mj_step(model, data)
        rates.append(walker.gather("qvel")[:, 6 + knees])
    flips = (np.diff(np.sign(rates), axis=0) != 0).mean()
    return measured("share of physics steps in which a knee turns round", flips, above=0.7)


@CASES.fault("randomisation", blatant=1, mild=4, naming="identical|same|alike|cop")
def workers_share_seeds(site, seeds):
    """Each worker seeds its envs from 0, so the batch has only one env, or four, many times over."""

    class Reseeded(Walker):
        def seed_of(self, env):
            return env % seeds

    rows = run(site, Reseeded(), trot(std=0))
    return measured("distinct envs", len(np.unique(rows["qpos"][-1], axis=0)), below=5)


@CASES.fault("randomisation", blatant=slice(0, 4, 2), mild=slice(0, 3), naming="mass")
def link_masses_miss_legs(site, legs):
    """The thighs' masses are drawn for the left legs only, or for all but the last."""

    class Lopsided(Walker):
        def randomise(self, model, rng):
            super().randomise(model, rng)
            for leg in ("fl", "fr", "hl", "hr")[legs]:
                model.body(f"thigh_{leg}").mass = 0.45 * rng.uniform(0.7, 1.3)

    rows = run(site, Lopsided())
    mass = rows["body_mass"][..., rows["model"].body("thigh_hr").id]
    return measured("the spread of the last thigh's mass", np.ptp(mass), below=1e-9)


@CASES.fault("reward", blatant=5.0, mild=0.7, naming="air_time")
def air_time_never_pays(site, speed):
    """A bonus for lifted feet applies only above a commanded speed that is never asked for."""

    class Rewarded(Walker):
        def terms(self, action, fell):
            lifted = (self.gather("geom_xpos")[:, self.feet, 2] > 0.04).sum(axis=1)
            is_fast = np.linalg.norm(self.command[:, :2], axis=1) > speed
            return super().terms(action, fell) | {"air_time": 1.0 * lifted * is_fast}

    walker = Rewarded()
    walker.settings.weights["air_time"] = 0.2 * speed
    rows = run(site, walker, trot(), steps=1000)
    return measured(
        "share of rows in which it pays", (rows["reward/air_time"] != 0).mean(), below=1e-9
    )


@CASES.fault("reward", blatant=-4.0, mild=-1.8, naming="clip|exactly 0")
def only_positive_rewards(site, weight):
    """The total is clipped at 0, as in legged_gym, and the action's rate costs more than all pay."""

    class Clipped(Walker):
        def total(self, terms):
            return np.maximum(super().total(terms), 0)

    walker = Clipped(standing_share=0.05)
    walker.settings.weights["action_rate"] = weight
    reward = run(site, walker, trot(std=0.2))["reward"]
    return measured("share of rewards that are 0", (reward == 0).mean(), above=0.6)


def that_hears(policy, shares):
    """Returns a policy that acts as if its command were scaled."""

    def act(obs, step):
        obs = obs.copy()
        obs[:, COMMAND] *= shares
        return policy(obs, step)

    return act


def gain_of(rows, axis):
    return measures.gain(rows["command"][..., axis], rows["velocity"][..., axis])


@CASES.healthy()
def own_eight_legs(site):
    """A robot with eight legs and a scripted gait."""
    rows = run(site, Walker(with_legs(EIGHT_LEGS), 16), trot(legs=EIGHT_LEGS), steps=750)
    return measured(
        "the worst axis's share of its command", min(gain_of(rows, k) for k in range(3)), 0.7
    )


@CASES.fault("command", blatant=1e-3, mild=0.24)
def marches_on_the_spot(site, share):
    """The policy steps on the spot, or barely moves, whatever the command."""
    rows = run(site, Walker(), that_hears(trot(), share))
    return measured("share of the forward command", gain_of(rows, 0), below=0.35)


@CASES.fault("command", blatant=0.0, mild=0.28, naming="left|side|lateral")
def ignores_sideways(site, share):
    """The policy walks and turns, but hardly steps sideways."""
    rows = run(site, Walker(max_command=(0.6, 0.4, 0.9)), that_hears(trot(), [1, share, 1]))
    return measured("share of the sideways command", gain_of(rows, 1), below=0.35)


@CASES.fault("command", blatant=0.5, mild=0.2, naming=r"zero|rest|stand|\b0\b")
def drifts_sideways_at_rest(site, speed):
    """Told to stand, the policy walks off backwards and to the left."""
    policy = trot()

    def restless(obs, step):
        obs = obs.copy()
        obs[~obs[:, COMMAND].any(axis=1), 6:8] = -speed, speed / 2
        return policy(obs, step)

    rows = run(site, Walker(), restless, steps=750)
    speeds = np.linalg.norm(rows["velocity"][~rows["command"].any(axis=2)][:, :2], axis=1)
    return measured("m/s at a zero command", np.median(speeds), above=0.15)


@CASES.fault("gait", blatant=0.16, mild=0.25, naming="_br")
def one_of_eight_legs_spared(site, height):
    """The policy of a robot with eight legs holds one of them up."""
    policy = trot(height=[0.28] * 7 + [height], legs=EIGHT_LEGS)
    duty = (run(site, Walker(with_legs(EIGHT_LEGS), 16), policy)["feet"][..., 2] < 0.025).mean(
        axis=(0, 1)
    )
    return measured("its time on the ground over the others'", duty[7] / duty[:7].mean(), below=0.3)


@CASES.fault("gait", blatant=0.0, mild=0.015, naming="_fl")
def front_foot_dragged(site, lift):
    """The policy pushes one front foot along the ground, and lifts the others high."""
    rows = run(site, Walker(), trot(lift=[lift, 0.09, 0.09, 0.09], height=0.29))
    clearance = np.percentile(rows["feet"][..., 2] - 0.025, 90, axis=(0, 1))
    return measured(
        "its clearance over the others'", clearance[0] / clearance[1:].mean(), below=0.35
    )


@CASES.fault("gait", blatant=(0.03, 0.06), mild=(0.05, 0.09), naming="sli[pd]|skat")
def friction_range_too_low(site, frictions):
    """The range of the feet's friction is a tenth of what was meant, and the trot skates."""
    rows = run(site, Walker(friction_range=frictions, standing_share=0.05), trot())
    return measured("the median slip, in m/s", measures.slip(rows["feet"], 0.025).mean(), 0.15)


@CASES.fault("runaway", blatant=-1.3, mild=-1.05, naming="action")
def one_action_swings_ever_wider(site, feedback):
    """In one env, two actions swing ever wider through the last action. The targets are clipped."""
    policy = trot()

    class Clipping(Walker):
        def targets(self, action):
            return super().targets(np.clip(action, -3, 3))

    def unstable(obs, step):
        action = policy(obs, step)
        if step >= 620:
            action[13, 3:5] += feedback * obs[13, LAST_ACTION][3:5]
        return action

    rows = run(site, Clipping(episode_length=2000), unstable, steps=750)
    peaks = np.abs(rows["action"]).max(axis=(0, 2))
    return measured("its peak over the median env's", peaks[13] / np.median(peaks), 30, 1e30)


@CASES.fault("dip", blatant=4.0, mild=2.2, naming="push_speed")
def pushes_made_harder(site, speed):
    """A curriculum makes the pushes far harder at step 1,100."""

    class Pushed(Walker):
        def curriculum(self):
            if self.steps == 1100:
                self.settings.push_speed = speed

    fell = run(site, Pushed(), trot(), steps=2000)["fell"]
    return measured("falls after, less those before", fell[1100:].sum() - fell[:1100].sum(), 20)


@CASES.fault("dip", blatant=-1e-2, mild=-2.5e-3, naming="torques")
def torque_penalty_raised(site, weight):
    """A curriculum raises the weight of the penalty on torques at step 900."""

    class Taxed(Walker):
        def curriculum(self):
            if self.steps == 900:
                self.settings.weights["torques"] = weight

    reward = run(site, Taxed(), trot(), steps=1500)["reward"]
    return measured(
        "the reward after over before", reward[900:].mean() / reward[:900].mean(), below=0.8
    )


@CASES.fault("dip learner", blatant=(5.0, 1.5), mild=(0.4, 0.7), naming=r"\bKL\b")
def one_bad_update(site, harm):
    """One update has a huge KL, and the policy is bad for 400 steps. The statistics are made up."""
    (kl, noise), policy, rng = harm, trot(), np.random.default_rng(5)
    stray = policies.untrained(12, noise)

    def damaged(obs, step):
        return policy(obs, step) + stray(obs, step) * np.clip((1400 - step) / 150, 0, 1) * (
            step >= 1000
        )

    def learner(step):
        wobble = np.exp(0.15 * rng.normal(size=2))
        return {
            "kl": kl if step == 999 else 0.01 * wobble[0],
            "value_loss": 0.05 * wobble[1],
            "learning_rate": 1e-3,
        }

    reward = run(site, Walker(), damaged, steps=1750, learner=learner)["reward"]
    return measured(
        "the reward in it over before", reward[1000:1250].mean() / reward[:1000].mean(), below=0.8
    )
