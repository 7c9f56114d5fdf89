"""A model's physics, a policy and a randomiser all take effect, or the user is told why not."""

import warnings

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx
from mujoco.studio import messages

import batchstudio as bs
from batchstudio.api.source_factory import SourceFactory
from batchstudio.steppers.engines import backends
from tests.support.tasks import Counter

STEPS = 20
PLUGIN = """<extension><plugin plugin="mujoco.pid">
  <instance name="pid"><config key="kp" value="4"/></instance></plugin></extension>"""
TENDON = '<tendon><fixed {}><joint joint="x" coef="1"/></fixed></tendon>'


def ball(option="", flag="", body="", joint="", geom="", floor="", actuator="motor", more=""):
    """Returns a ball that an actuator pushes along the floor."""
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>{more}
      <option timestep=".01" {option}><flag {flag}/></option>
      <worldbody>
        <geom type="plane" size="1 1 1" friction=".2" {floor}/>
        <body pos="0 0 .0995" {body}>
          <joint name="x" type="slide" axis="1 0 0" {joint}/><joint type="slide"/>
          <geom size=".1" mass="1" friction=".2" {geom}/>
        </body>
      </worldbody>
      <actuator>{actuator and f'<{actuator} joint="x"/>'}</actuator>
    </mujoco>""")


def push(obs, rng):
    return jnp.full(1, 10.0)


def in_c(model):
    data, rows = mujoco.MjData(model), []
    data.ctrl[:] = 10
    for _ in range(STEPS):
        mujoco.mj_step(model, data)
        rows.append(data.qpos.copy())
    return np.array(rows)


# For each feature, the parts of a model that use it, and the same parts without it.
FEATURES = [
    ("actuator delay", {"actuator": 'motor delay=".05" nsample="8"'}, {}),
    (
        "actearly",
        {"actuator": 'general dyntype="filter" dynprm=".05" actearly="true"'},
        {"actuator": 'general dyntype="filter" dynprm=".05"'},
    ),
    ("armature", {"actuator": 'motor armature="1"'}, {}),
    ("actuator's damping", {"actuator": 'motor damping="3"'}, {}),
    ("actuator's damping", {"actuator": 'motor damping="0 3"'}, {}),
    (
        "actuatorgroupdisable",
        {"option": 'actuatorgroupdisable="0"'},
        {"option": 'actuatorgroupdisable="1"'},
    ),
    ("polynomial damping", {"joint": 'damping="0 3"'}, {"joint": 'damping="3"'}),
    ("polynomial stiffness", {"more": TENDON.format('stiffness="0 50"')}, {}),
    (
        "ellipsoid",
        {"option": 'viscosity="1"', "geom": 'fluidshape="ellipsoid" fluidcoef="1 1 1 1 1"'},
        {"geom": 'fluidshape="ellipsoid"'},
    ),
    ("adhesion", {"geom": 'adhesion="5"'}, {}),
    ("surface velocity", {"floor": 'surfacevel="9 0 0 0 0 0"'}, {}),
    (
        "noslip",
        {"option": 'noslip_iterations="5"', "actuator": 'motor gear=".1"'},
        {"actuator": 'motor gear=".1"'},
    ),
    ("plugins", {"more": PLUGIN, "actuator": 'plugin plugin="mujoco.pid" instance="pid"'}, {}),
]


@pytest.mark.parametrize(("feature", "parts", "plain_parts"), FEATURES)
def test_a_feature_that_mjx_ignores_needs_c_mujoco_and_its_absence_does_not(
    feature, parts, plain_parts
):
    model, plain = ball(**parts), ball(**plain_parts)
    assert np.abs(in_c(model) - in_c(plain)).max() > 1e-5
    assert not backends.needs_c_mujoco(plain, mjx.put_model(plain))
    with pytest.warns(UserWarning, match=f"{feature}.*runs in C MuJoCo"):
        assert backends.needs_c_mujoco(model, mjx.put_model(model))


@pytest.mark.parametrize("name", ["actuator delay", "noslip", "plugins"])
def test_by_default_such_a_model_moves_as_in_c(name):
    model = next(ball(**parts) for feature, parts, _ in FEATURES if feature == name)
    with pytest.warns(UserWarning, match="runs in C MuJoCo"):
        sim = bs.Simulation(model, num_envs=1, policy=push)
    sim.step(STEPS)
    np.testing.assert_allclose(sim.history.read("qpos")[1:, 0], in_c(model), atol=1e-7)


@pytest.mark.parametrize("timing", ['delay=".05" nsample="8"', 'interval=".07" nsample="2"'])
def test_a_users_task_reads_a_late_sensor_as_in_c(timing):
    class Sensing(Counter):
        def __init__(self):
            self.mj_model = ball(more=f'<sensor><jointpos joint="x" {timing}/></sensor>')
            self.mjx_model, self.dt = mjx.put_model(self.mj_model), 0.01

        def step(self, state, action):
            data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
            return state._replace(data=data, reward=data.sensordata[0])

    task = Sensing()
    with pytest.warns(UserWarning, match="runs in C MuJoCo"):
        sim = bs.Simulation(task, num_envs=1, policy=push)
    sim.step(STEPS)
    data = mujoco.MjData(task.mj_model)
    data.ctrl[:] = 10
    mujoco.mj_step(task.mj_model, data, STEPS)
    assert 0 < data.sensordata[0] < in_c(task.mj_model)[-3, 0]
    assert sim.history.read("reward")[-1, 0] == pytest.approx(data.sensordata[0], abs=1e-6)


def test_a_model_that_is_dropped_on_the_window_gets_its_own_default():
    factory = SourceFactory(bs.Simulation(Counter(), num_envs=1))
    with pytest.warns(UserWarning, match="runs in C MuJoCo"):
        dropped = factory.rebuilt(ball(actuator='motor armature="1"'), "")
    assert dropped.store.origin.backend == "mujoco"


def test_a_branch_of_a_rollout_keeps_the_feature():
    model = ball(actuator='motor armature="1"')
    data, rows = mujoco.MjData(model), []
    data.ctrl[:] = 10
    for _ in range(STEPS):
        rows.append((data.qpos.copy(), data.qvel.copy(), data.ctrl.copy()))
        mujoco.mj_step(model, data)
    qpos, qvel, ctrl = map(np.array, zip(*rows, strict=True))
    with pytest.warns(UserWarning, match="replays the recorded inputs"):
        branch = bs.branch(bs.from_arrays(model, qpos=qpos, qvel=qvel, ctrl=ctrl), 0, 0)
    branch.step(STEPS - 1)
    np.testing.assert_allclose(branch.history.read("qpos")[:, 0], qpos, atol=1e-5)


def test_mjx_is_used_if_it_is_asked_for_with_a_warning():
    task = Counter()
    task.mj_model.opt.noslip_iterations = 2
    with pytest.warns(UserWarning, match="noslip solver, which the mjx backend ignores"):
        assert bs.Simulation(task, backend="mjx", num_envs=1).batch.task.engine.name == "mjx"


def test_a_body_that_starts_asleep_is_refused_and_one_that_may_sleep_is_not():
    with pytest.raises(bs.Error, match='sleep="init"'):
        bs.Simulation(ball(flag='sleep="enable"', body='sleep="init"', actuator=""))
    model = ball(flag='sleep="enable"', actuator="")
    assert not backends.needs_c_mujoco(model, mjx.put_model(model))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"actuator": ""}, "has no actuators"),
        ({"flag": 'actuation="disable"'}, 'Remove actuation="disable"'),
        ({"option": 'actuatorgroupdisable="0"'}, "Remove actuatorgroupdisable"),
    ],
)
def test_a_policy_that_can_move_nothing_says_why(parts, cause):
    with pytest.warns(UserWarning, match=f"The policy has no effect.*{cause}"):
        sim = bs.Simulation(ball(**parts), backend="mujoco", num_envs=2, policy="random")
    sim.step(STEPS)
    assert not sim.history.read("qpos")[..., 0].any()


@pytest.mark.parametrize(("actuator", "policy"), [("motor", "random"), ("", None), ("", "zero")])
def test_nothing_is_said_of_a_policy_that_acts_or_of_none(actuator, policy):
    with warnings.catch_warnings(action="error"):
        sim = bs.Simulation(ball(actuator=actuator), backend="mujoco", num_envs=1, policy=policy)
    sim.step(STEPS)
    assert sim.history.read("qpos")[..., 0].any() == bool(actuator)


def test_control_noise_that_can_move_nothing_says_why(show, recwarn):
    window = show(bs.Simulation(ball(actuator=""), backend="mujoco", num_envs=1))
    window.viewer.send_to_sim(messages.StepControlSnapshot(noise_scale=0.5))
    window.until(lambda: any("control noise" in str(each.message) for each in recwarn))
    assert "the model has no actuators" in str(recwarn[-1].message)


class OwnUnwrapped(Counter):
    """Keeps its model under two names, and pushes its block with 1 N for 0.1 s in each step."""

    def __init__(self, name="_mjx_model"):
        super().__init__()
        self._mjx_model, self.unwrapped, self.name = self.mjx_model, self, name
        self.copy = self.mjx_model.replace()

    def step(self, state, action):
        data = state.data.replace(qfrc_applied=jnp.ones(1))
        return state._replace(data=mjx.step(getattr(self, self.name), data))


class Wrapper:
    def __init__(self, env, is_own_unwrapped=False):
        self.env, self.mjx_model = env, env.mjx_model
        self.unwrapped = self if is_own_unwrapped else env
        env.parent = self

    def __getattr__(self, name):
        return getattr(self.env, name)


def masses(model, rng):
    in_axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=jnp.array([[0, 2.0], [0, 4.0]])), in_axes


@pytest.mark.parametrize(
    "make",
    [
        OwnUnwrapped,
        lambda: OwnUnwrapped("mjx_model"),
        lambda: Wrapper(Wrapper(OwnUnwrapped())),
        lambda: Wrapper(OwnUnwrapped(), is_own_unwrapped=True),
    ],
)
def test_each_env_steps_its_own_model_however_the_task_keeps_it(make):
    task = make()
    nominal = task.mjx_model
    sim = bs.Simulation(task, num_envs=2, randomize=masses, backend="mujoco")
    sim.step(1)
    np.testing.assert_allclose(sim.history.read("qvel")[1, :, 0], [0.1 / 2, 0.1 / 4], rtol=1e-6)
    assert task.mjx_model is task._mjx_model is nominal


def test_a_task_that_steps_a_copy_of_its_model_cannot_be_randomised():
    with pytest.raises(bs.Error, match="would ignore each env's own body_mass"):
        bs.Simulation(OwnUnwrapped("copy"), num_envs=2, randomize=masses, backend="mujoco")
