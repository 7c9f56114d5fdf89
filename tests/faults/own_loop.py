"""A walking task as users write one by hand: C MuJoCo, NumPy and a `Probe` in a Python loop.

It has the built-in quadruped's model. A case plants its fault in `Settings`, in the model, or by
overriding one method.
"""

import copy
import dataclasses
import pathlib

import mujoco
import numpy as np

import batchstudio as bs
from tests.faults import policies
from tests.faults.cases import Rows

STANCE = np.tile([0.0, 0.8, -1.6], 4)
# Some parts of a quadruped's observation.
VELOCITY, COMMAND, _PHASE, LAST_ACTION = slice(0, 3), slice(6, 9), slice(9, 11), slice(35, 47)
_MODEL = pathlib.Path(bs.__file__).parent / "rl" / "tasks" / "models" / "quadruped.xml"
_SUBSTEPS, DT, _STRIDE_SECONDS = 4, 0.02, 0.36
# Each leg's hip as (x, y), and its phase in a stride.
LEGS = {
    "fl": (0.2, 0.12, 0),
    "fr": (0.2, -0.12, 0.5),
    "hl": (-0.2, 0.12, 0.5),
    "hr": (-0.2, -0.12, 0),
}


def spec():
    return mujoco.MjSpec.from_file(str(_MODEL))


def with_legs(legs):
    """Returns the model with the legs of a dict that is like `LEGS`, and begins with those."""
    edited = spec()
    for leg, (x, y, _) in list(legs.items())[4:]:
        body = edited.body("torso")
        for link, joint, place in (
            ("hip", "roll", (x, y, 0)),
            ("thigh", "hip", (0, 0, 0)),
            ("shin", "knee", (0, 0, -0.2)),
        ):
            body = body.add_body(name=f"{link}_{leg}", pos=place)
            body.add_joint(edited.find_default(joint), name=f"{joint}_{leg}")
            body.add_geom(edited.find_default(link))
            servo = edited.add_actuator(edited.default, name=f"{joint}_{leg}")
            servo.trntype, servo.target = mujoco.mjtTrn.mjTRN_JOINT, f"{joint}_{leg}"
        body.add_geom(edited.find_default("foot"), name=f"foot_{leg}")
    stance = np.resize(STANCE, 3 * len(legs))
    edited.keys[0].qpos, edited.keys[0].ctrl = [0, 0, 0.3, 1, 0, 0, 0, *stance], stance
    return edited.compile()


@dataclasses.dataclass
class Settings:
    episode_length: int = 200
    action_scale: float = 0.25
    max_command: tuple[float, ...] = (0.6, 0.25, 0.9)
    standing_share: float = 0.15
    push_speed: float = 0.2
    friction_range: tuple[float, float] = (0.7, 1.2)
    mass_range: tuple[float, float] = (0.85, 1.15)
    weights: dict[str, float] = dataclasses.field(
        default_factory=lambda: {
            "tracking": 1.5,
            "turning": 0.75,
            "alive": 0.5,
            "tilt": -2.0,
            "action_rate": -0.01,
            "torques": -1e-4,
            "fall": -5.0,
        }
    )


class Walker:
    """A batch of robots that follow velocity commands."""

    def __init__(self, model=None, envs=24, **settings):
        self.settings, self.envs, self.steps = Settings(**settings), envs, 0
        self.nominal = model or spec().compile()
        self.models = [copy.copy(self.nominal) for _ in range(envs)]
        self.datas = [mujoco.MjData(model) for model in self.models]
        self._scratch = mujoco.MjData(self.nominal)
        self.rngs = [np.random.default_rng(self.seed_of(env)) for env in range(envs)]
        self.feet = np.flatnonzero(self.nominal.geom_priority)
        self.stance = np.resize(STANCE, self.nominal.nu)
        self.torso = self.nominal.body("torso").id
        self.command, self.last_action = np.zeros((envs, 3)), np.zeros((envs, self.nominal.nu))
        self.phase, self.age = np.zeros(envs), np.zeros(envs, int)
        for env in range(envs):
            self.reset(env)
            self.age[env] = self.rngs[env].integers(self.settings.episode_length // 2)

    def seed_of(self, env):
        return env

    def gather(self, name):
        return np.array([getattr(data, name) for data in self.datas])

    def fields(self):
        names = ("geom_friction", "body_mass")
        return {name: np.array([getattr(model, name) for model in self.models]) for name in names}

    def reset(self, env):
        self.randomise(self.models[env], self.rngs[env])
        mujoco.mj_setConst(self.models[env], self._scratch)
        self.reset_state(self.models[env], self.datas[env], self.rngs[env])
        self.reset_buffers(env)
        self.command[env] = self.draw_command(self.rngs[env])
        self.phase[env], self.age[env] = self.rngs[env].uniform(), 0

    def randomise(self, model, rng):
        model.geom_friction[self.feet, 0] = rng.uniform(*self.settings.friction_range)
        scale = rng.uniform(*self.settings.mass_range)
        model.body_mass[self.torso] = self.nominal.body_mass[self.torso] * scale

    def reset_state(self, model, data, rng):
        mujoco.mj_resetDataKeyframe(model, data, 0)
        half_yaw = rng.uniform(-np.pi, np.pi) / 2
        data.qpos[2:7] = 0.305, np.cos(half_yaw), 0, 0, np.sin(half_yaw)
        data.qpos[7:] += rng.uniform(-0.03, 0.03, model.nu)

    def reset_buffers(self, env):
        self.last_action[env] = 0

    def draw_command(self, rng):
        moves = rng.uniform() > self.settings.standing_share
        return moves * rng.uniform(-1, 1, 3) * self.settings.max_command

    def motion(self):
        """Returns (forward, left, turn), and the direction of gravity, in the torso's frame."""
        qpos, qvel = self.gather("qpos"), self.gather("qvel")
        velocity = np.c_[_to_body(qpos[:, 3:7], qvel[:, :3])[:, :2], qvel[:, 5]]
        return velocity, _to_body(qpos[:, 3:7], np.array([0.0, 0.0, -1.0]))

    def observe(self):
        angle = 2 * np.pi * self.phase
        joints, rates = self.gather("qpos")[:, 7:] - self.stance, 0.05 * self.gather("qvel")[:, 6:]
        clock = np.c_[np.sin(angle), np.cos(angle)]
        return np.hstack([*self.motion(), self.command, clock, joints, rates, self.last_action])

    def targets(self, action):
        return self.stance + self.settings.action_scale * action

    def advance(self, model, data, target):
        data.ctrl = target
        mujoco.mj_step(model, data, _SUBSTEPS)

    def terms(self, action, fell):
        velocity, gravity = self.motion()
        error = (velocity - self.command) ** 2
        return {
            "tracking": np.exp(-4 * error[:, :2].sum(1)),
            "turning": np.exp(-4 * error[:, 2]),
            "alive": 1.0 - fell,
            "tilt": (gravity[:, :2] ** 2).sum(1),
            "action_rate": ((action - self.last_action) ** 2).sum(1),
            "torques": (self.gather("actuator_force") ** 2).sum(1),
            "fall": 1.0 * fell,
        }

    def total(self, terms):
        return sum(terms.values())

    def has_fallen(self):
        return (self.motion()[1][:, 2] > -0.5) | (self.gather("qpos")[:, 2] < 0.1)

    def curriculum(self):
        """Called every 25 steps. It may change the settings."""

    def step(self, action):
        """Returns the channels of one step. It resets no env."""
        self.steps += 1
        for env, target in enumerate(self.targets(action)):
            data, rng = self.datas[env], self.rngs[env]
            if rng.uniform() < DT / 3:
                data.qvel[:2] += self.settings.push_speed * rng.uniform(-1, 1, 2)
            self.advance(self.models[env], data, target)
        self.age += 1
        self.phase = (self.phase + DT / _STRIDE_SECONDS) % 1
        fell, weights = self.has_fallen(), self.settings.weights
        terms = {name: weights[name] * value for name, value in self.terms(action, fell).items()}
        timed_out = (self.age >= self.settings.episode_length) & ~fell
        self.last_action = action.copy()
        return {
            "reward": self.total(terms),
            "done": fell | timed_out,
            "truncated": timed_out,
            "termination": {"fell": fell},
            "metrics": {f"reward/{name}": value for name, value in terms.items()},
            "command": self.command.copy(),
        }


def trot(lift=0.08, height=0.28, legs=LEGS, std=0.05):
    """Returns a scripted policy. `lift` and `height` are in metres, for all legs or for each."""
    hips, phases = np.split(np.array([*legs.values()]), [2], axis=1)

    def act(obs, step):
        command, velocity = obs[:, COMMAND], obs[:, VELOCITY]
        sweep = 1.1 * command + 0.3 * (command - velocity)
        turn = sweep[:, 2, None, None] * hips[:, ::-1] * [-1, 1]
        phase = (np.arctan2(*obs[:, _PHASE].T)[:, None] / (2 * np.pi) + phases.T) % 1
        swings, progress = phase >= 0.5, 2 * phase % 1
        along = np.where(swings, -0.5 * np.cos(np.pi * progress), 0.5 - progress)[..., None]
        landed = np.where(swings, progress, 1 - progress)[..., None]
        feet = along * (sweep[:, None, :2] + turn) * _STRIDE_SECONDS / 2
        feet += 0.1 * (velocity - command)[:, None, :2] * landed
        moves = command.any(axis=1, keepdims=True)
        x, y = (moves * feet[..., axis] for axis in (0, 1))
        z = moves * swings * np.multiply(lift, np.sin(np.pi * progress)) - np.asarray(height)
        x, drop = x - 0.015, np.hypot(y, z)
        bend = np.arccos(np.minimum(np.hypot(x, drop) / 0.4, 0.97))
        angles = np.stack([np.arctan2(y, -z), bend - np.arctan2(x, drop), -2 * bend], axis=-1)
        return (angles - STANCE[:3]).reshape(len(obs), -1) / Settings.action_scale

    return policies.sampled(act, std)


def run(site, walker, policy=None, steps=500, clip=250, learner=None):
    """Returns the rows. `learner(step)` gives the statistics of an update, every 25 steps."""
    policy, rows = policy or policies.untrained(walker.nominal.nu), Rows()
    options = site.probe_options(DT, clip)
    with bs.Probe(walker.nominal, dt=DT, model=walker.fields(), **options) as probe:
        obs = walker.observe()
        for step in range(steps):
            if step % 25 == 0:
                walker.curriculum()
                probe.tag(train_step=step // 25, settings=walker.settings)
            start = {"reset_qpos": walker.gather("qpos"), "reset_qvel": walker.gather("qvel")}
            action = policy(obs, step)
            rows.add(obs=obs, action=action, age=walker.age, **start, **walker.fields())
            channels = walker.step(action)
            state = {name: walker.gather(name) for name in ("time", "qpos", "qvel", "ctrl")}
            obs = walker.observe()
            probe.record(state, obs=obs, action=action, **start, **channels)
            rows.add(**state, **channels.pop("metrics"), **channels.pop("termination"), **channels)
            rows.add(feet=walker.gather("geom_xpos")[:, walker.feet], velocity=walker.motion()[0])
            rows.add(force=walker.gather("actuator_force"))
            if len(ended := np.flatnonzero(channels["done"])):
                for env in ended:
                    walker.reset(env)
                probe.set_models({k: v[ended] for k, v in walker.fields().items()}, ended)
                obs[ended] = walker.observe()[ended]
            if learner and step % 25 == 24:
                probe.log_learner(**learner(step))
        site.keep_ring(probe.history())
    return rows.stacked() | {"model": walker.nominal}


def _to_body(quat, vector):
    twice = 2 * np.cross(vector, quat[:, 1:])
    return vector + quat[:, :1] * twice + np.cross(twice, quat[:, 1:])
