"""A branch keeps its source's control rate, counts only its own failures, and shows its model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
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
