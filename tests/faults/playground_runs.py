"""Steps a Playground task, or a built-in one, in Brax's wrappers.

The physics is C MuJoCo's, which compiles in a fraction of MJX's time. The description and the rows
are the Brax adapter's. They go to `record` and not to a tape, which would be compiled too.
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from mujoco_playground import registry, wrapper
from mujoco_playground._src import mjx_env

import batchstudio as bs
from batchstudio.history.model import playground_internals
from batchstudio.history.schema.state import PARTS
from batchstudio.probe import inputs
from batchstudio.steppers.engines.c_mujoco import MujocoEngine
from batchstudio.trainers import brax
from tests.faults import policies
from tests.faults.cases import Rows

GO1 = "Go1JoystickFlatTerrain"
_KEPT = ("qpos", "qvel", "ctrl", "sensordata", "site_xpos", "geom_xpos", "actuator_force")


def load(site, name, settings=None):
    """Returns a task, with some settings changed by their dotted keys."""
    if site.menagerie:
        mjx_env.MENAGERIE_PATH = epath.Path(site.menagerie)
    task = registry.load(name, config_overrides={"impl": "jax", **(settings or {})})
    task.randomise = registry.get_domain_randomizer(name)
    return task


def load_hand(site, name):
    """Returns a task of a hand with a cube, whose centre of mass is not randomised.

    C MuJoCo has compiled the cube as a simple body, and refuses to move that.
    """
    task = load(site, name)
    cube, own = task.mj_model.body("cube").id, task.randomise

    def randomise(model, rng):
        drawn, in_axes = own(model, rng)
        centres = drawn.body_ipos.at[:, cube].set(model.body_ipos[cube])
        return drawn.replace(body_ipos=centres), in_axes

    task.randomise = randomise
    return task


def built_in(kind):
    """Returns one of batchstudio's own tasks, in the form that Brax's wrappers take."""

    def converted(state, info):
        return mjx_env.State(*state[:3], state.done.astype(float), state.metrics, info | state.info)

    own = {
        "reset": lambda self, rng: converted(kind.reset(self, rng), {}),
        "step": lambda self, state, action: converted(kind.step(self, state, action), state.info),
    }
    task = type(kind.__name__, (kind,), own)("mujoco")
    task.unwrapped, task.randomise = task, getattr(task, "randomize", None)
    task._config = types.SimpleNamespace(episode_length=task.episode_length)
    return task


def scripted(task):
    """Returns a built-in task's own controller as a policy."""
    act = jax.jit(jax.vmap(lambda obs: task.controller(obs, None)))
    return lambda obs, step: np.asarray(act(obs))


def change_result(task, method, change):
    """Has one of a task's methods return `change(result, *arguments)`, as a subclass would."""
    own = getattr(task, method)
    setattr(task, method, lambda *arguments: change(own(*arguments), *arguments))


def edit_model(task, edit):
    """Changes a task's model, as an edit of its XML would."""
    edit(task.mj_model)
    task._mjx_model = mjx_env.mjx.put_model(task.mj_model, impl="jax")


def trained(site, name="go1", std=0.08):
    """Returns one of the policies that Playground ships for its sim-to-sim examples."""
    return policies.sampled(policies.from_onnx(site.policies / f"{name}_policy.onnx"), std)


def run(site, task, policy=None, steps=500, clip=250, envs=24, keys=None, wrap=None, watch=None):
    """Returns the rows. Their state is that before any reset.

    `keys` replaces the envs' random keys, `wrap` Playground's wrappers, and `watch(state)` returns
    more to keep.
    """
    policy = policy or policies.untrained(task.action_size, squash=True)
    keys = jax.random.split(jax.random.PRNGKey(0), envs) if keys is None else keys
    env = (wrap or wrapper.wrap_for_brax_training)(
        task,
        episode_length=task._config.episode_length,
        randomization_fn=task.randomise and functools.partial(task.randomise, rng=keys),
    )
    captured, rows = brax.CapturedEnv(env), Rows()

    @jax.jit
    def step(state, action):
        state, data, channels = captured.step(state, action)
        own = {name: getattr(data, name) for name in _KEPT} | (watch(state) if watch else {})
        parts = {name: getattr(data, name, None) for name in PARTS}
        return _strongly_typed(state), inputs.named_values(task.mj_model, parts, channels), own

    probe = bs.Probe(task.mj_model, **site.probe_options(task.dt, clip))
    tracing = MujocoEngine().tracing(task.mj_model, needs_derived=True)
    with probe, tracing, playground_internals.with_old_clip(task):
        probe.recorder.describe(brax.description_of(env))
        state = jax.jit(lambda keys: _strongly_typed(env.reset(keys)))(keys)
        has_groups = isinstance(state.obs, dict) and "state" in state.obs
        if has_groups or not isinstance(state.obs, dict):
            probe.tag(policy_obs="obs/state" if has_groups else "obs")
        for index in range(steps):
            probe.tag(train_step=index * envs)
            obs = jax.device_get(state.obs["state"] if has_groups else state.obs)
            action = np.float32(policy(obs, index))
            state, row, own = step(state, action)
            parts, channels = inputs.state_and_channels(jax.tree.map(np.asarray, row))
            probe.record(parts, **channels)
            timed_out = np.asarray(state.info["truncation"]) > 0
            rows.add(obs=0 if isinstance(obs, dict) else obs)
            rows.add(action=action, reward=state.reward, timed_out=timed_out, **own)
            rows.add(failed=(np.asarray(state.done) > 0) & ~timed_out, **state.metrics)
            rows.add(command=state.info.get("command", 0))
        site.keep_ring(probe.history())
    return rows.stacked() | {"model": task.mj_model}


def _strongly_typed(state):
    """A weakly typed leaf would have the step compiled twice."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
