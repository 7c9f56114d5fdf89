"""The mujoco backend, against plain loops of `mj_step` and against MJX."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.rl.tasks.cartpole import Cartpole
from batchstudio.steppers.engines import c_mujoco
from tests.support import compiles, trainers
from tests.support.tasks import TEST_DATA, bare_arm

# MJX has neither this solver nor collisions of a cylinder with a box.
REFUSED = """<mujoco><option solver="PGS" timestep="0.005"/><worldbody><geom type="box" size="1 1 .1"/>
<body pos="0 0 .4" euler="20 10 0"><freejoint/><geom type="cylinder" size=".1 .1"/></body>
</worldbody></mujoco>"""


def plain_loop(model, ctrl):
    data, rows = mujoco.MjData(model), []
    for data.ctrl in ctrl:
        mujoco.mj_step(model, data)
        rows.append(np.r_[data.qpos, data.qvel])
    return np.array(rows, np.float32)


def states(history, env):
    return np.concatenate([history.read(part, env)[:, 0] for part in ("qpos", "qvel")], axis=1)


def test_a_bare_models_rows_equal_a_plain_loop_and_a_rewind_and_a_branch_repeat_them(tmp_path):
    model = mujoco.MjModel.from_xml_path(str(TEST_DATA / "humanoid" / "humanoid.xml"))
    sim = bs.Simulation(model, backend="mujoco", num_envs=3, policy="random", history=2)
    sim.step(300)
    history, before = sim.history, states(sim.history, 2)
    # A humanoid that flails is chaotic. With a state of floats, it would be far off by now.
    np.testing.assert_array_equal(before[1:], plain_loop(model, history.read("ctrl", 2)[1:, 0]))
    assert history.frame(2).contacts.source == history.frame(2).backend == "mujoco"
    history.save(tmp_path / "a.zarr")
    with compiles.counted() as compiled:
        sim.rewind(120)
        sim.step(180)
    np.testing.assert_array_equal(states(history, 2), before)
    twin = bs.branch(bs.open(tmp_path / "a.zarr"), 2, 120)
    twin.step(180)
    np.testing.assert_array_equal(states(twin.history, 0), before[120:])
    assert compiled == []


def test_a_model_that_mjx_refuses_is_offered_to_it_and_runs():
    model = mujoco.MjModel.from_xml_string(REFUSED)
    with pytest.raises(bs.Error, match="--backend=mujoco"):
        bs.Simulation(model)
    sim = bs.Simulation(model, backend="mujoco", num_envs=2)
    sim.step(200)
    np.testing.assert_array_equal(states(sim.history, 1)[1:], plain_loop(model, np.zeros((200, 0))))
    twin = bs.branch(sim, 0, 0, options={"gravity": [0, 0, 0]})
    twin.step(50)
    assert twin.history.read("qpos", 0, 50)[0, 0, 2] == np.float32(0.4)


def test_each_env_is_stepped_with_the_model_that_is_shown():
    sim = bs.Simulation(
        bare_arm(),
        backend="mujoco",
        num_envs=40,
        policy="random",
        randomize=trainers.heavier,
        episode_length=30,
    )
    sim.step(60)
    history = sim.history
    assert len({history.frame(env).model.body_mass[1] for env in range(40)}) == 40
    for env in (0, 39):
        expected = plain_loop(history.frame(env).model, history.read("ctrl", env)[31:, 0])
        np.testing.assert_allclose(states(history, env)[31:], expected, rtol=1e-5, atol=1e-6)


def test_a_cube_spins_about_the_centre_of_mass_that_was_drawn_for_it():
    xml = """<mujoco><worldbody><body simple="{}"><freejoint/><geom type="box" size=".1 .1 .1"/>
    </body></worldbody><keyframe><key qvel="0 0 0 1 2 3"/></keyframe></mujoco>"""

    def moved(model, rng):
        fields = {"body_ipos": jnp.tile(model.body_ipos.at[1, 0].set(0.0625), (len(rng), 1, 1))}
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_ipos": 0})
        return model.tree_replace(fields), in_axes

    simple, model = (mujoco.MjModel.from_xml_string(xml.format(s)) for s in ("auto", "false"))
    sim = bs.Simulation(simple, backend="mujoco", num_envs=1, keyframe="0", randomize=moved)
    sim.step(100)
    model.body_ipos[1, 0], model.body_sameframe[:] = 0.0625, 0
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_step(model, data, 100)
    np.testing.assert_allclose(states(sim.history, 0)[-1], np.r_[data.qpos, data.qvel], atol=1e-6)


def test_an_env_that_diverges_is_seen_to_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sim = bs.Simulation(bare_arm(), backend="mujoco", num_envs=3, keyframe="0")
    sim.batch.amend(np.array([1]), {"qvel": np.full((1, 2), 9e9)})
    sim.step(20)
    assert [hit.env for hit in sim.history.failures()] == [1]
    assert sim.history.read("health", 1, 20).all() and not list(tmp_path.iterdir())
    np.testing.assert_array_equal(states(sim.history, 0), states(sim.history, 2))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["cartpole", "arm", "quadruped", "pile", "CartpoleSwingup"])
def test_a_task_runs_unchanged_and_agrees_with_mjx(request, task):
    if task == "CartpoleSwingup":
        on_mjx = bs.Simulation(task, num_envs=4, policy="random")
    else:
        on_mjx = bs.Simulation(task, num_envs=4) if task == "arm" else request.getfixturevalue(task)
    recipe = on_mjx.batch.task.recipe
    in_c = bs.Simulation(task, backend="mujoco", num_envs=recipe.num_envs, policy=recipe.policy)
    for sim in (on_mjx, in_c):
        sim.step(10)
    names = [name for name in in_c.history.channels if name.startswith(("qpos", "reward", "obs"))]
    for name in names:
        np.testing.assert_allclose(in_c.history.read(name), on_mjx.history.read(name), atol=0.02)
    assert np.ptp(in_c.history.read("qpos"), axis=0).max() > 1e-3
    if task == "cartpole":
        twin = bs.branch(on_mjx, 3, 4, backend="mujoco")
        twin.step(6)
        expected = on_mjx.history.read("reward", 3)[4:]
        np.testing.assert_allclose(twin.history.read("reward"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("read", "name"),
    [(lambda d: d._impl.contact.dist, "contact"), (lambda d: d.efc_force, "efc_force")],
)
def test_a_task_that_reads_what_c_cannot_supply_is_refused_with_the_fields_name(read, name):
    class Reading(Cartpole):
        def step(self, state, action):
            state = super().step(state, action)
            return state._replace(reward=jnp.sum(read(state.data)))

    with pytest.raises(bs.Error, match=f"reads data._impl.{name},"):
        bs.Simulation(Reading(), backend="mujoco")
    # The task's own calls are left as they were.
    task = Cartpole()
    assert "callback" not in str(
        jax.make_jaxpr(task.step)(task.reset(jax.random.key(0)), jnp.zeros(1))
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_host_is_called_in_the_same_way_from_any_platform(monkeypatch, platform):
    def on_host(results, rounded, factors):
        np.asarray(results[0])[...] = np.asarray(rounded) * np.asarray(factors["a"])[:, None]
        np.asarray(results[1])[...] = np.asarray(rounded)[:, :1]

    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: platform)
        call = c_mujoco._as_traceable(on_host, (jnp.zeros(2), jax.ShapeDtypeStruct((1,), "f")))
    rounded = np.arange(6, dtype="f").reshape(3, 2)
    scaled, first = jax.jit(jax.vmap(lambda row: call(row, {"a": jnp.float32(2)})))(rounded)
    np.testing.assert_array_equal(np.c_[scaled, first], np.c_[2 * rounded, rounded[:, 0]])
