"""What must hold on both engines: each env's own model, and its true contacts and sensors."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.rl.tasks.quadruped import Quadruped
from tests.support import compiles
from tests.support.tasks import Counter

pytestmark = pytest.mark.slow

MASSES = np.array([0.5, 2.0, 7.0, 30.0])
# Ball i stands on the floor in env j if i < j. Otherwise it is small, and a spring holds it up.
RADII = np.where(np.arange(3) < np.arange(4)[:, None], 0.11, 0.05)

SCENE = """
<mujoco>
  <option timestep="0.004" gravity="2 0 -9.81" cone="{cone}" iterations="30" ls_iterations="20"/>
  <default><geom contype="1" conaffinity="0" condim="1"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" contype="0" conaffinity="1"/>
    <body name="box" pos="0 0 .1">
      <freejoint/><geom name="box" type="box" size=".2 .2 .1" mass="1" condim="3"/>
    </body>
    <body pos="1 0 .1"><joint type="slide" stiffness="900" damping="30"/>
      <geom name="a" size=".11" mass="1"/></body>
    <body pos="2 0 .1"><joint type="slide" stiffness="900" damping="30"/>
      <geom name="b" size=".11" mass="1" condim="4"/></body>
    <body pos="3 0 .1"><joint type="slide" stiffness="900" damping="30"/>
      <geom name="c" size=".11" mass="1" condim="6"/></body>
  </worldbody>
  <sensor>
    <framelinvel objtype="body" objname="box"/>
    <contact geom1="floor" geom2="box" data="found force" reduce="maxforce"/>
  </sensor>
</mujoco>
"""


def randomize(model, rng):
    fields = {
        "body_mass": jax.vmap(lambda mass: model.body_mass.at[1].set(mass))(MASSES),
        "geom_size": jax.vmap(lambda radii: model.geom_size.at[2:, 0].set(radii))(RADII),
        "geom_rgba": jax.vmap(lambda red: model.geom_rgba.at[1, 0].set(red))(MASSES / 30),
    }
    in_axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
    return model.tree_replace(fields), in_axes


@pytest.fixture(
    scope="module",
    params=[("mjx", "pyramidal"), ("warp", "pyramidal"), ("warp", "elliptic")],
    ids="-".join,
)
def resting(request):
    backend, cone = request.param
    scene = SCENE.format(cone=cone)
    sim = bs.Simulation(
        mujoco.MjModel.from_xml_string(scene),
        backend=backend,
        num_envs=4,
        randomize=randomize,
        reset_noise=0.05,
        channels=lambda state: {"sensordata": state.data.sensordata},
    )
    sim.step(150)
    return backend, sim


@pytest.mark.parametrize("step", [120, -1])
def test_each_envs_contacts_carry_its_own_weight(resting, step):
    backend, sim = resting
    for env, mass in enumerate(MASSES):
        contacts = sim.history.frame(env, step).contacts
        under_box = (contacts.geom == [0, 1]).all(axis=1)
        assert contacts.source == backend
        assert contacts.normal_force[under_box].sum() == pytest.approx(9.81 * mass, rel=0.01)
        # Friction holds the box against the sideways pull.
        total = contacts.force[under_box].sum(axis=0)
        assert total == pytest.approx([-2 * mass, 0, 9.81 * mass], abs=0.1 * mass)
    assert not sim.history.read("health").any()


def test_each_env_has_its_own_contacts_where_c_mujoco_puts_them(resting):
    _, sim = resting
    for env in range(4):
        frame = sim.history.snapshot(envs=[env]).frame(env)
        ours, theirs, force = frame.contacts, frame.data.contact, np.zeros(6)
        assert len(ours) == len(theirs) == 4 + env
        for index, position in enumerate(theirs.pos):
            nearest = np.linalg.norm(ours.pos - position, axis=1).argmin()
            np.testing.assert_allclose(ours.pos[nearest], position, atol=1e-4)
            np.testing.assert_allclose(ours.normal[nearest], theirs.frame[index, :3], atol=1e-4)
            assert ours.geom[nearest].tolist() == theirs.geom[index].tolist()
            mujoco.mj_contactForce(frame.model, frame.data, index, force)
            if theirs.geom[index, 1] > 1:
                assert ours.normal_force[nearest] == pytest.approx(force[0], rel=0.01)


def test_a_frame_has_its_envs_model(resting):
    _, sim = resting
    for env, mass in enumerate(MASSES):
        frame = sim.history.frame(env)
        assert frame.model.body("box").mass == pytest.approx(mass)
        assert frame.model.geom_size[2:, 0] == pytest.approx(RADII[env])
        # C MuJoCo agrees that it rests, which it would not with a mass that was half applied.
        assert np.abs(frame.data.qacc[:3]).max() < 0.1


def test_sensors_of_high_type_numbers_agree_with_c_mujoco(resting):
    _, sim = resting
    for env, step in [(0, 3), (1, 20), (3, 140)]:
        # A step leaves the readings of the state that it began with.
        read = sim.history.read("sensordata", env, step + 1)[0, 0]
        expected = sim.history.frame(env, step).data.sensordata
        np.testing.assert_allclose(read[:3], expected[:3], atol=1e-4)
        np.testing.assert_allclose(read[3:5], expected[3:5], rtol=0.02, atol=1e-3)
    assert read[3] == 4
    assert read[4] > 9.81 * MASSES[3] / 4


def test_a_rewind_is_exact_even_from_a_future_that_diverged(resting):
    _, sim = resting
    old = sim.history.snapshot()
    sim.batch.set_overrides(2, xfrc_applied=np.full((5, 6), np.nan))
    sim.step(2)
    sim.batch.clear_overrides()
    assert len(sim.history.frame(2).contacts) == 0
    with compiles.counted() as compiled:
        sim.rewind(130)
        sim.step(20)
    assert compiled == []
    for name in old.channels:
        assert sim.history.read(name).tobytes() == old.read(name).tobytes(), name
    assert sim.batch.resume_bytes < sim.batch.store.nbytes / 2


def test_the_grid_shows_each_envs_sizes_and_colours(resting, show):
    window = show(resting[1].history)
    fields = window.viewer.batch.view(window.viewer.model).model_fields
    np.testing.assert_allclose(fields["geom_size"][:, 2:, 0], RADII, rtol=1e-6)
    np.testing.assert_allclose(fields["geom_rgba"][:, 1, 0], MASSES / 30, rtol=1e-6)


def test_contacts_cost_nothing_until_asked_for_and_then_compile_once(puck):
    with compiles.counted() as compiled:
        frame = puck.history.frame(0)
        assert frame.data.ncon == 0
        assert compiled == []
        assert frame.contacts.force.shape == (0, 3)
        first = list(compiled)
        assert len(puck.history.frame(7).contacts) == 0
    assert first == compiled != []
    twin = bs.branch(puck, 3, num_envs=12, history=1.0)
    with compiles.counted() as compiled:
        assert len(twin.history.frame(0).contacts) == 0
    assert compiled == []


def test_a_change_that_all_envs_share_reaches_the_engine_and_the_frames():
    def on_the_moon(model, rng):
        moon = model.tree_replace({"opt.gravity": jnp.array([1.6, 0, 0])})
        return moon, jax.tree.map(lambda _: None, model)

    model = Counter().mj_model
    sim = bs.Simulation(model, num_envs=2, randomize=on_the_moon)
    sim.step(10)
    frame = sim.history.frame(1)
    assert (frame.data.qvel[0], frame.model.opt.gravity[0]) == pytest.approx((1.6, 1.6))
    assert not model.opt.gravity.any()


def test_the_quadrupeds_own_randomiser_varies_its_feet():
    env = Quadruped()
    batched, in_axes = env.randomize(env.mjx_model, jax.random.split(jax.random.PRNGKey(0), 50))
    varied = np.flatnonzero(np.ptp(batched.geom_friction[..., 0], axis=0) > 0.5)
    assert [env.mj_model.geom(each).name[:4] for each in varied] == ["foot"] * 4
    assert in_axes.geom_friction == in_axes.body_mass == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": Counter(), "randomize": randomize}, "no unwrapped._mjx_model"),
        ({"task": "cartpole", "randomize": True}, "no randomiser of its own"),
        ({"task": "cartpole", "randomize": lambda model, rng: 1 / 0}, "randomiser failed"),
        ({"task": Counter(), "backend": "warp"}, "built for the mjx backend"),
        ({"task": "cartpole", "njmax": 9}, "for --backend=warp"),
        (
            {
                "task": mujoco.MjModel.from_xml_string(SCENE.format(cone="pyramidal")),
                "randomize": randomize,
                "num_envs": 5,
            },
            r"body_mass the shape \(4, 5\).*5 envs",
        ),
    ],
)
def test_what_does_not_fit_together_is_refused(options, message):
    with pytest.raises(bs.Error, match=message):
        bs.Simulation(**options)
