"""A branch keeps its source's control rate, counts only its own failures, and shows its model."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from batchstudio.base.env import State
from batchstudio.rl.tasks.cartpole import Cartpole
from tests.support.tasks import Counter


def rollout(dt):
    return bs.from_arrays(Counter().mj_model, qpos=np.arange(4.0)[:, None], dt=dt)


def test_a_branch_repeats_each_action_to_keep_the_control_rate_or_refuses():
    with pytest.warns(UserWarning, match="no exact rerun"):
        twin = bs.branch(rollout(0.4), 0, 1, task=Counter(), policy="zero")
    twin.step(2)
    assert twin.history.dt == pytest.approx(0.4)
    assert twin.history.read("qpos").ravel().tolist() == [1, 5, 9]
    assert twin.history.read("reward")[1:].ravel().tolist() == [8, 8]
    for dt in (0.05, 0.25):
        with pytest.raises(bs.Error, match=r"no multiple of the 0\.1 s of Counter"):
            bs.branch(rollout(dt), 0, 1, task=Counter())
    with pytest.raises(bs.Error, match=r"give the option timestep=0\.0833333333"):
        bs.branch(rollout(0.25), 0, 1)


class Remembering(Cartpole):
    """Observes a body's position, its command and, as Playground's robots do, an older action."""

    def reset(self, rng):
        info = {"command": jax.random.uniform(rng, (1,)), "actions": jnp.zeros(2)}
        return self._state(mjx.forward(self.mjx_model, self.start), info)

    def step(self, state, action):
        data = mjx.forward(self.mjx_model, self.advance(state.data.replace(ctrl=action)))
        actions = jnp.append(action, state.info["actions"][0])
        return self._state(data, state.info | {"actions": actions})

    def _state(self, data, info):
        obs = jnp.concatenate([data.qvel, data.xpos[1, :1], info["command"], info["actions"]])
        return State(data, obs, -data.qpos[0], False, {"place": data.qpos[0]}, info)


def swaying(obs, memory, rng):
    return jnp.sin(obs.sum() + memory)[None], obs[0]


@pytest.mark.slow
def test_row_0_has_the_observation_of_its_own_row_however_little_was_recorded(tmp_path):
    options = {"policy": bs.Recurrent(swaying, 0.0), "backend": "mujoco"}
    sim = bs.Simulation(Remembering(), num_envs=2, seed=3, **options)
    sim.step(12)
    true = {name: sim.history.read(name, 1) for name in sim.history.channels}

    def source(*names, start=0, **others):
        arrays = {name: true[name][start:] for name in ("time", "qpos", "qvel", "ctrl", *names)}
        return bs.from_arrays(sim.history.frame(1).model, **arrays, **others)

    with pytest.warns(UserWarning, match="replays the recorded inputs"):
        replay = bs.branch(source(), 0, 0, backend="mujoco")
    replay.step(8)
    for rows, step in [
        (source("action", "command"), 8),
        (source("action", "command", obs=np.ones((13, 1, 2))), 8),
        (source("action", "command", "obs", start=5), 3),
    ]:
        with pytest.warns(UserWarning, match="no exact rerun"):
            twin = bs.branch(rows, 0, step, task=Remembering(), **options)
        twin.step(4)
        for name in ("obs", "action", "command", "reward", "metrics/place", "qpos"):
            np.testing.assert_allclose(twin.history.read(name), true[name][8:], 0, 1e-5, True, name)

    # These have no row before, and the state of another task. The actions and command are unknown.
    for rows, step in [(source(start=8), 0), (replay, 8)]:
        with pytest.warns(UserWarning, match="no exact rerun"):
            twin = bs.branch(rows, 0, step, task=Remembering(), **options)
        np.testing.assert_allclose(twin.history.read("obs")[0, 0, :3], true["obs"][8, 0, :3], 1e-4)

    # A recorded observation has the noise that the policy really saw.
    with pytest.warns(UserWarning, match="no exact rerun"):
        twin = bs.branch(source(obs=true["obs"] + 1), 0, 8, task=Remembering(), **options)
    np.testing.assert_array_equal(twin.history.read("obs")[0], true["obs"][8] + 1)


class Timed(Remembering):
    """Also observes how many steps it has taken, and where it was in the step before."""

    def reset(self, rng):
        state = super().reset(rng)
        data = mjx.forward(self.mjx_model, state.data.replace(qvel=jax.random.normal(rng, (2,))))
        return self._timed(self._state(data, state.info), jnp.zeros(()), data.qvel)

    def step(self, state, action):
        stepped = super().step(state, action)
        return self._timed(stepped, state.info["count"] + 1, state.info["qvel"])

    def _timed(self, state, count, qvel_before):
        obs = jnp.concatenate([state.obs, qvel_before * (count > 0), count[None]])
        return state._replace(obs=obs, info=state.info | {"count": count, "qvel": state.data.qvel})


@pytest.mark.slow
def test_what_the_task_counts_is_that_of_the_row():
    options = {"policy": "zero", "backend": "mujoco"}
    sim = bs.Simulation(Timed(), num_envs=2, seed=3, **options)
    sim.step(82)
    true = {name: sim.history.read(name, 1) for name in sim.history.channels}
    names = "time", "qpos", "qvel", "ctrl", "action", "command", "episode_step"
    model = sim.history.frame(1).model
    whole, late = (bs.from_arrays(model, **{n: true[n][i:] for n in names}) for i in (0, 70))
    with bs.Probe(model, "timed", dt=sim.history.dt) as probe:
        for step in range(21):
            row = {name: true[name][step] for name in names[:-1]}
            channels = {name: row.pop(name) for name in ("action", "command")}
            probe.record(row, **channels)
        clip = probe.history().snapshot()
    for rows, start, step in [(whole, 0, 0), (clip, 0, 20), (whole, 0, 80), (late, 70, 80)]:
        with pytest.warns(UserWarning, match="no exact rerun"):
            twin = bs.branch(rows, 0, step - start, task=Timed(), **options)
        twin.step(2)
        obs = twin.history.read("obs")
        assert obs[:, 0, -1].tolist() == [step, step + 1, step + 2]
        np.testing.assert_allclose(obs, true["obs"][step : step + 3], 0, 1e-4)


def test_a_task_without_physics_takes_its_observation_from_the_row_before_or_refuses():
    with pytest.warns(UserWarning, match="no exact rerun"):
        assert bs.branch(rollout(0.1), 0, 2, task=Counter()).history.read("obs").item() == 2
    unlike_a_reset = bs.from_arrays(Counter().mj_model, qpos=np.full((2, 1), 5.0), dt=0.1)
    with pytest.raises(bs.Error, match="Branch from a later step"):
        bs.branch(unlike_a_reset, 0, 0, task=Counter())


def adding(amount):
    return bs.Recurrent(lambda obs, memory, rng: (memory[None], memory + amount), 0.0)


@pytest.mark.slow
def test_a_recordings_memory_goes_only_to_the_policy_that_made_it(tmp_path):
    sim = bs.Simulation(Counter(), num_envs=1, policy=adding(1.0))
    sim.step(5)
    sim.history.save(tmp_path / "run")
    for amount, actions in ((1.0, [5, 6]), (3.0, [0, 3])):
        twin = bs.branch(bs.open(tmp_path / "run"), 0, 5, task=Counter(), policy=adding(amount))
        twin.step(2)
        assert twin.history.read("action")[1:].ravel().tolist() == actions


@pytest.mark.slow
def test_the_noise_is_added_to_each_replay_and_to_a_branch_that_begins_with_a_reset():
    model = Counter().mj_model
    rows = bs.from_arrays(model, qpos=np.zeros((4, 1)), dt=model.opt.timestep)
    with pytest.warns(UserWarning, match="replays"):
        twin = bs.branch(rows, 0, 0, num_envs=3, noise=1.0, backend="mujoco")
    twin.step(6)
    qvel = twin.history.read("qvel")[..., 0]
    assert len(set(qvel[1])) == 3 and qvel[1:4].tolist() == qvel[4:].tolist()
    assert bs.cross_check(twin, 2, 0).parted is None

    sim = bs.Simulation(Counter(2), num_envs=1)
    sim.step(2)
    with pytest.warns(UserWarning, match="begins a new one"):
        twin = bs.branch(sim, 0, 2, num_envs=3, noise=1.0)
    twin.step(3)
    qvel = twin.history.read("qvel")[..., 0]
    assert len(set(qvel[1])) == 3 and not qvel[3].any()


ROCKS = """<mujoco><option timestep="0.01"/><asset>
  <mesh name="low" vertex="-.1 -.1 0  .1 -.1 0  0 .1 0  0 0 .1"/>
  <mesh name="high" vertex="-.1 -.1 0  .1 -.1 0  0 .1 0  0 0 .1" scale="2 2 2"/>
</asset><worldbody><geom type="plane" size="0 0 1"/>
  <body pos="0 0 .05"><joint type="slide"/><geom type="mesh" mesh="{}" mass="1"/></body>
</worldbody></mujoco>"""


@pytest.mark.parametrize("backend", ["mujoco", "mjx"])
@pytest.mark.slow
def test_a_branch_has_the_mesh_of_its_env(backend):
    nominal, own = (mujoco.MjModel.from_xml_string(ROCKS.format(each)) for each in ("low", "high"))
    names = "geom_dataid", "geom_pos", "geom_quat", "geom_size", "geom_rbound", "geom_aabb"
    data = mujoco.MjData(own)
    with bs.Probe(nominal, model={name: getattr(own, name)[None] for name in names}) as probe:
        for _ in range(30):
            probe.record({name: getattr(data, name)[None] for name in ("qpos", "qvel")})
            mujoco.mj_step(own, data)
        rows = probe.history().snapshot()
    with pytest.warns(UserWarning, match="replays"):
        twin = bs.branch(rows, 0, 0, backend=backend)
    twin.step(29)
    np.testing.assert_allclose(twin.history.read("qpos"), rows.read("qpos"), atol=2e-3)
    assert twin.history.frame(0).model.geom_dataid.tolist() == own.geom_dataid.tolist()
    with pytest.raises(bs.Error, match="needs another geom_dataid"):
        bs.branch(rows, 0, 0, backend=backend, task=nominal)


@pytest.mark.slow
def test_a_field_that_no_backend_varies_is_changed_in_a_bare_model(arm):
    arm.batch.amend(np.array([0]), {"qvel": [[3.0, 0.0]]})
    twin = bs.branch(arm, 0, backend="mujoco", fields={"actuator_damping": [5.0, 5.0]})
    twin.step(10)
    model = copy.copy(arm.history.frame(0).model)
    model.actuator_damping = 5
    data = mujoco.MjData(model)
    data.qpos, data.qvel = twin.history.read("qpos")[0, 0], [3, 0]
    mujoco.mj_step(model, data, 10)
    np.testing.assert_allclose(twin.history.read("qpos")[-1, 0], data.qpos, atol=1e-6)


def test_a_replay_ends_where_the_envs_model_changes():
    model = Counter().mj_model
    with bs.Probe(model) as probe:
        for step in range(6):
            if step == 4:
                probe.set_models({"body_mass": 2 * model.body_mass[None]}, [0])
            probe.record({"qpos": np.zeros((1, 1))})
        with pytest.warns(UserWarning, match="for 3 steps.* model changes after"):
            bs.branch(probe.history(), 0, 0, backend="mujoco")


@pytest.mark.slow
def test_a_clip_of_a_brax_run_offers_its_task_and_checkpoint_with_its_settings(tmp_path, show):
    from mujoco_playground import registry, wrapper

    from tests.rl.policies.test_checkpoints import save

    save(tmp_path / "weights", 100, obs=jnp.zeros(5))
    changes = {"impl": "jax", "ctrl_dt": 0.02}
    env = registry.load("CartpoleBalanceSparse", config_overrides=changes)
    with bs.Probe(env.mj_model, log=tmp_path / "run", log_every=4) as probe:
        probe.tag(checkpoint=tmp_path / "weights")
        wrapped = probe.wrap(wrapper.wrap_for_brax_training)(env, 100, 2)
        state, step = (
            jax.jit(wrapped.reset)(jax.random.split(jax.random.PRNGKey(0), 2)),
            jax.jit(wrapped.step),
        )
        for _ in range(4):
            state = jax.block_until_ready(step(state, jnp.zeros((2, 1))))
    run = bs.Run(tmp_path / "run")
    with pytest.warns(UserWarning, match="task='CartpoleBalanceSparse' and policy='.*weights'"):
        assert "reward" not in bs.branch(run.clips[0].history, 0, 0).history.channels

    window = show(run)
    window.pause_at(1)
    form = window.open_panel("debug").form
    assert (form.settings.task, form.settings.policy) == ("", "")
    form.take_offer()
    form.settings.num_envs = 1
    form.submit([])
    window.until(lambda: window.controls and window.report.can_go_back and window.report.step > 1)
    twin = window.controls.history
    assert twin.store.origin.recipe["settings"] == {"ctrl_dt": "0.02", "action_repeat": "1"}
    assert np.diff(twin.read("time").ravel()[:3]) == pytest.approx([0.04, 0.04], abs=1e-6)
    assert twin.read("action")[1].any() and twin.read("reward")[1].item() == 2


def test_a_branch_from_the_last_row_of_a_fall_offers_the_steps_before_and_counts_no_failure(show):
    sim = bs.Simulation(Counter(15), num_envs=2)
    sim.step(20)
    with pytest.warns(UserWarning, match="last of its episode.*branch from step 5"):
        twin = bs.branch(sim, 0, 15, num_envs=2)
    twin.step(14)
    assert twin.history.failures() == []
    twin.step(1)
    assert [hit.step for hit in twin.history.failures()] == [15, 15]
    window = show(sim)
    form = window.open_panel("debug").form
    for cursor, offered in ((15, 5), (14, None)):
        window.pause_at(cursor)
        assert form.step_before_end() == offered


class Drawing(Cartpole):
    def reset(self, rng):
        state = super().reset(rng)
        return state._replace(info=state.info | {"scale": jax.random.uniform(rng)})

    def step(self, state, action):
        masses = self.mjx_model.body_mass * state.info["scale"]
        return state._replace(data=mjx.step(self.mjx_model.replace(body_mass=masses), state.data))


class Assigning(Cartpole):
    def reset(self, rng):
        masses = self.mjx_model.body_mass * jax.random.uniform(rng)
        self._mjx_model = self.mjx_model.replace(body_mass=masses)
        return super().reset(rng)


class Passing(Cartpole):
    def step(self, state, action):
        step = jax.jit(lambda model, data: mjx.step(model, data))
        return state._replace(data=step(self.mjx_model, state.data))


def test_a_task_that_draws_its_own_model_is_refused_and_one_that_only_passes_it_on_is_not():
    for task in (Drawing(), Assigning()):
        with pytest.raises(bs.Error, match="changes its model's body_mass as it runs"):
            bs.Simulation(task)
    sim = bs.Simulation(Passing(), backend="mujoco", num_envs=1)
    sim.step(2)
    assert sim.history.frame(0).data.time == pytest.approx(0.04)


@pytest.mark.slow
def test_a_branch_keeps_a_timestep_that_was_edited_in_its_source():
    model = mujoco.MjModel.from_xml_string(ROCKS.format("low"))
    sim = bs.Simulation(model, backend="mujoco", num_envs=1)
    opt = copy.copy(model.opt)
    opt.timestep = 0.004
    sim.batch.prepare_options(opt)()
    sim.step(3)
    twin = bs.branch(sim, 0)
    twin.step(2)
    assert np.diff(twin.history.read("time").ravel()) == pytest.approx([0.004, 0.004])
    assert twin.history.dt == 0.004
