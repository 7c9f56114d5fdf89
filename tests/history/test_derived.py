"""Derived channels, against C MuJoCo and against physics."""

import copy
import dataclasses

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.lazy_pass import LazyPass
from batchstudio.base import long_jobs
from batchstudio.history import derived
from batchstudio.history.forward import MujocoPass
from tests.support import scenes, trainers

# A 2 kg box under a 1 kg ball, a servo that is too weak for its rail's stop, and a ball that drops.
MODEL = mujoco.MjModel.from_xml_string("""
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body name="box" pos="0 0 .1"><joint type="slide"/><geom name="crate" type="box" size=".2 .2 .1" mass="2"/></body>
    <body name="top ball" pos="0 0 .3"><joint type="slide"/><geom size=".1" mass="1"/></body>
    <body name="cart" pos="2 0 1"><joint name="rail" type="slide" axis="1 0 0" range="-.01 .01"/>
      <geom size=".1" mass="1" contype="0" conaffinity="0"/></body>
    <body name="drop" pos="-1 0 .4"><joint type="slide"/><geom size=".1" mass="1"/></body>
  </worldbody>
  <actuator>
    <position name="weak" joint="rail" kp="100" forcerange="-5 5"/>
    <position name="strong" joint="rail" kp="2" forcerange="-8 8"/>
    <position name="free" joint="rail" kp="1"/>
  </actuator>
  <sensor><jointpos name="place" joint="rail"/><framepos name="height" objtype="body" objname="drop"/></sensor>
</mujoco>""")
ENVS = 3


@pytest.fixture(
    scope="module",
    params=["mujoco", "mjx", pytest.param("warp", marks=pytest.mark.slow)],
)
def history(request):
    if request.param == "mujoco":
        return scenes.stepped(MODEL, 120, ctrl=1.0)[0]
    sim = bs.Simulation(
        MODEL,
        num_envs=ENVS,
        backend=request.param,
        policy=lambda obs, rng: np.ones(3),
        randomize=trainers.heavier,
    )
    sim.step(120)
    return sim.history


def c_mujoco(history, env, step):
    frame = history.frame(env, step)
    data = mujoco.MjData(frame.model)
    for name in ("qpos", "qvel", "ctrl"):
        getattr(data, name)[:] = frame.channels[name]
    mujoco.mj_forward(frame.model, data)
    return data


def test_what_rests_has_its_weight(history):
    for env in history.env_ids:
        box, ball = 9.81 * history.frame(env).model.body_mass[1:3]
        expected = {
            "contact(box, floor)": box + ball,
            "contact(floor, crate)": box + ball,
            "contact(top ball, box)": ball,
            'contact("top ball")': ball,
            "contact(box)": box + 2 * ball,
            "contact(drop, box)": 0,
        }
        found = {name: history.read(name, env, 120).item() for name in expected}
        assert found == pytest.approx(expected, rel=0.01)


def trotter(options="", flags=""):
    """A 10 kg trunk on four legs that are servos, with the solver of a model for training."""
    legs = "".join(
        f"""<body pos="{n} 0 0"><joint name="leg{n}" type="slide" armature=".1" damping="5"/>
        <geom size=".03" pos="0 0 -.2" mass=".3" solimp=".9 .95 .03"/></body>"""
        for n in range(4)
    )
    servos = "".join(f'<position joint="leg{n}" kp="1000"/>' for n in range(4))
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
    <option timestep="0.004" {options}><flag {flags}/></option>
    <worldbody><geom name="floor" type="plane" size="0 0 1"/><body pos="0 0 .23">
    <joint type="slide"/><geom size=".04" mass="8.8"/>{legs}</body><site name="ground" size="9"/>
    </worldbody><actuator>{servos}</actuator><sensor><touch site="ground"/></sensor></mujoco>""")


def trot(model, backend):
    """Returns a steady trot with the model's solver options, as if that engine had made it."""
    steady = trotter()
    data = mujoco.MjData(steady)
    with bs.Probe(model, history=2.0) as probe:
        for _ in range(500):
            data.ctrl = 0.04 * np.sin(4 * np.pi * data.time) * np.array([1, -1, 1, -1])
            mujoco.mj_step(steady, data)
            probe.record({n: np.array([getattr(data, n)]) for n in ("qpos", "qvel", "ctrl")})
        history = probe.history().snapshot()
    history.store.origin = dataclasses.replace(history.store.origin, forward=LazyPass(backend))
    return history


def solved_force(history, step, **options):
    frame = history.frame(0, step)
    model = copy.copy(frame.model)
    for name, value in options.items():
        setattr(model.opt, name, value)
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = (frame.channels[n] for n in ("qpos", "qvel", "ctrl"))
    mujoco.mj_forward(model, data)
    return data.qfrc_constraint[0]


@pytest.mark.parametrize(
    ("backend", "options", "flags"),
    [
        ("mujoco", 'iterations="1"', ""),
        ("mujoco", 'ls_iterations="1" solver="CG"', ""),
        ("mujoco", 'iterations="1" solver="CG"', 'warmstart="disable"'),
        ("mujoco", 'iterations="1" solver="CG"', ""),
        ("mujoco", 'iterations="1" solver="PGS"', ""),
        ("mjx", 'iterations="1"', ""),
        pytest.param("warp", 'iterations="1"', "", marks=pytest.mark.slow),
    ],
)
def test_feet_carry_the_weight_though_the_model_stops_its_solver_early(backend, options, flags):
    model = trotter(options, flags)
    history, steps = trot(model, backend), range(250, 500, 5)
    force = history.read("contact(floor)", steps=steps).ravel()
    assert force.mean() == pytest.approx(10 * 9.81, rel=0.15)
    expected = [solved_force(history, step, iterations=999, ls_iterations=99) for step in steps]
    early = [solved_force(history, step) for step in steps]
    assert np.abs(np.subtract(early, expected)).max() > 0.5
    np.testing.assert_allclose(force, expected, atol=0.1)
    frames = [history.frame(0, step) for step in steps]
    assert frames[0].contacts.source == backend
    for found in (
        history.read("sensordata", steps=steps).ravel(),
        [frame.contacts.normal_force.sum() for frame in frames],
        [frame.data.sensordata[0] for frame in frames],
    ):
        np.testing.assert_allclose(found, expected, atol=0.1)
    for frame in frames:
        assert frame.model.opt == trotter(options, flags).opt
        np.testing.assert_array_equal(frame.data.qacc_warmstart, frame.channels["qacc_warmstart"])


def test_the_contacts_of_a_rollout_say_if_it_lacks_ctrl():
    assert "record ctrl" in still().frame(0).contacts.note
    assert not still(ctrl=np.ones((50, 20, 3))).frame(0).contacts.note


def test_a_stalled_motor_has_saturation_1(history):
    np.testing.assert_allclose(history.read("saturation", 0, 120)[0, 0], [1, 2 / 8, 0], atol=0.005)
    assert history.rank("saturation", "max", 1, component="weak")[0].value == pytest.approx(1)


def test_the_values_are_c_mujocos(history):
    env, steps = history.env_ids[-1], [70, 0, 26, 27, 70]
    references = [c_mujoco(history, env, step) for step in steps]
    for name in ("sensordata", "actuator_force", "xpos"):
        expected = [getattr(data, name) for data in references]
        np.testing.assert_allclose(history.read(name, env, steps)[:, 0], expected, atol=1e-5)
    deepest = [-data.contact.dist.min(initial=0) for data in references]
    np.testing.assert_allclose(history.read("penetration", env, steps)[:, 0], deepest, atol=1e-6)
    assert max(deepest) > 0.005


def test_ranks_and_percentiles_agree_with_numpy(history):
    force = history.read("contact(drop)")
    hit = history.rank("contact(drop)", "max", 1)[0]
    assert (hit.step, hit.env) == np.unravel_index(force.argmax(), force.shape)
    # It falls 0.3 m before it touches.
    assert (force > 0).argmax(axis=0) == pytest.approx(np.sqrt(0.6 / 9.81) / 0.01, abs=1)
    expected = np.percentile(history.read("sensordata")[..., 3], [5, 50, 95], axis=1).T
    np.testing.assert_allclose(history.percentiles("sensordata", component="height.2"), expected)


def test_a_recording_gives_the_same_and_lists_them_apart(history, tmp_path):
    history.save(tmp_path / "run.zarr", steps=range(20, 30))
    recording = bs.open(tmp_path / "run.zarr")
    assert recording.derived["xpos"] == (5, 3) and "contact(box)" in recording.derived
    assert not recording.derived.keys() & recording.channels.keys()
    expected = history.read("contact(drop)", steps=range(20, 30))
    np.testing.assert_allclose(recording.read("contact(drop)"), expected, rtol=1e-4)


def test_a_condition_on_a_derived_channel_stops_where_it_is_first_met():
    sim = bs.Simulation(MODEL, num_envs=ENVS, policy="zero")
    hit = sim.run_until("contact(drop, floor) > 1 and xpos[drop.z] < 0.2", steps=100)
    force = sim.history.read("contact(drop, floor)")[:, 0]
    assert hit == (0, (force > 1).argmax(), pytest.approx(force[hit.step]))
    assert hit.step == sim.history.steps[-1] == 25


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each forward pass."""
    sizes, quantities = [], MujocoPass.quantities

    def counted(self, models, envs, steps, rows):
        sizes.append(len(rows))
        return quantities(self, models, envs, steps, rows)

    monkeypatch.setattr(MujocoPass, "quantities", counted)
    return sizes


def still(envs=20, **channels):
    return bs.from_arrays(MODEL, qpos=np.zeros((50, envs, 4)), **channels)


def test_each_row_is_computed_once_within_the_caches_limit(passes, monkeypatch):
    history = still()
    history.read("xpos", envs=[3, 4])
    for name in ("xpos", "contact(box)", "saturation"):
        history.read(name)
    assert sum(passes) == 1000

    monkeypatch.setattr(derived, "_MAX_CACHE_BYTES", 50_000)
    small = still()
    np.testing.assert_array_equal(small.read("xpos"), history.read("xpos"))
    assert 0 < derived._cache_of(small.store)._bytes <= 50_000


def test_a_job_can_be_stopped_and_keeps_what_it_has_done(passes):
    history, meter = still(), long_jobs.Meter()
    history.read("xpos", steps=range(5))
    meter.is_stopped = True
    with meter.watching(), pytest.raises(long_jobs.StoppedError):
        history.read("xpos")
    assert meter.fraction == pytest.approx(0.1)
    history.read("xpos")
    assert sum(passes) == 1000


def test_a_recorded_channel_wins_and_a_diverged_row_is_nan():
    assert still(penetration=np.full((50, 20), 7.0)).read("penetration").min() == 7
    qvel = np.zeros((50, 20, 4))
    qvel[8, 2] = np.nan
    is_nan = np.isnan(still(qvel=qvel).read("contact(box)"))
    assert np.argwhere(is_nan).tolist() == [[8, 2]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("contact(bxo)", "Did you mean 'box'"),
        ("contact()", "Write contact"),
        ("contact(box, floor, drop)", "Write contact"),
        ("saturaton", "Did you mean 'saturation'"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(bs.Error, match=message):
        still(1).read(name)


@pytest.mark.parametrize(
    ("joint", "actuator", "expected"),
    [
        ("", '<motor joint="a" gear="3" ctrlrange="-2 4"/>', [0.25, 0.5]),
        ('actuatorfrcrange="-12 4"', '<motor joint="a" gear="3" forcerange="-2 2"/>', [0.75, 0.5]),
        ("", '<motor joint="a"/>', [0, 0]),
    ],
)
def test_saturation_is_a_share_of_the_tightest_limit(joint, actuator, expected):
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><body><joint name="a" {joint}/><geom size="1"/></body></worldbody>'
        f"<actuator>{actuator}</actuator></mujoco>"
    )
    history = bs.from_arrays(model, qpos=np.zeros((2, 1)), ctrl=[[1.0], [-1.0]])
    assert history.read("saturation").ravel().tolist() == pytest.approx(expected)
