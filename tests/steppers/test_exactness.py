"""The ring against plain MJX, and against itself after a rewind."""

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from batchstudio.history.schema.state import PARTS
from tests.support.running import Command
from tests.support.tasks import TEST_DATA, Counter

pytestmark = pytest.mark.slow

ENVS, ROWS, STEPS, NOISE = 4, 12, 30, 0.3


def bits(array):
    return np.asarray(array).tobytes()


@pytest.fixture(
    scope="module", params=["humanoid/humanoid.xml", "pendula.xml", "actuator/arm26.xml"]
)
def run(request):
    """What we held before and after the ring wrapped, and every `mjx.Data` of a plain scan."""
    path = TEST_DATA / request.param
    model = mujoco.MjModel.from_xml_path(str(path))
    low, high = np.float32(model.actuator_ctrlrange.T)

    def policy(obs, rng):
        return jax.numpy.where(obs[model.nq] > 0, high, low)

    history = (ROWS - 1) * model.opt.timestep
    sim = bs.Simulation(path, num_envs=ENVS, history=history, policy=policy, reset_noise=NOISE)
    sim.step(7)
    before = sim.history.snapshot()
    sim.step(1)
    sim.step(STEPS - 8)

    mjx_model = mjx.put_model(model)

    def reset(key):
        data = mjx.make_data(model)
        return data.replace(qvel=data.qvel + NOISE * jax.random.normal(key, (model.nv,)))

    def step(data):
        obs = jax.numpy.concatenate([data.qpos, data.qvel])
        return mjx.step(mjx_model, data.replace(ctrl=policy(obs, None)))

    def scan(data):
        return jax.lax.scan(lambda d, _: (jax.vmap(step)(d), d), data, length=STEPS + 2)[1]

    first = jax.jit(jax.vmap(reset))(jax.random.split(jax.random.PRNGKey(0), ENVS))
    return request.param, model, before, sim.history, jax.device_get(jax.jit(scan)(first))


def test_every_row_equals_a_plain_scan_bit_for_bit(run):
    name, model, before, after, plain = run
    assert (before.steps, after.steps) == (range(8), range(STEPS + 1 - ROWS, STEPS + 1))
    assert {"pendula.xml": model.nmocap, "actuator/arm26.xml": model.na}.get(name, model.nu) > 0
    assert np.ptp(plain.qpos[STEPS], axis=0).max() > 0
    for history in (before, after):
        for part in PARTS:
            expected = getattr(plain, part)[history.steps.start : history.steps.stop]
            assert history.read(part).shape == expected.shape, part
            assert bits(history.read(part)) == bits(expected), part


def test_a_frame_has_the_poses_that_mjx_computes(run):
    *_, history, plain = run
    for env, step in [(0, STEPS), (3, STEPS - 5), (1, history.steps[0])]:
        data = history.frame(env, step).data
        # MJX computes a row's poses at the start of the next step.
        np.testing.assert_allclose(data.xpos, plain.xpos[step + 1, env], atol=1e-5)
        np.testing.assert_allclose(data.xmat, plain.xmat[step + 1, env].reshape(-1, 9), atol=1e-5)
        np.testing.assert_array_equal(data.act, plain.act[step, env])


@pytest.mark.parametrize("back_to", [0, 13, 40])
def test_a_rewind_repeats_random_commands_actions_and_resets(random_quadruped, back_to):
    sim, old = random_quadruped
    assert old.read("done", steps=range(41, 100)).any(axis=0).all()
    assert len(np.unique(old.read("command", 0, range(41, 101)), axis=0)) > 1
    sim.rewind(back_to)
    assert sim.history.steps == range(back_to + 1)
    sim.step(3)
    sim.step(97 - back_to)
    for channel in old.channels:
        assert bits(sim.history.read(channel)) == bits(old.read(channel)), channel


@pytest.fixture(scope="module")
def random_quadruped():
    sim = bs.Simulation("quadruped", num_envs=3, policy="random", episode_length=20)
    sim.step(100)
    return sim, sim.history.snapshot()


AS_USERS_RUN_IT = """
import sys, batchstudio as bs, mujoco, numpy as np
from tests.steppers.engines.test_warp import BOX
from batchstudio.steppers.transition import Noise

# More envs than restart in one group, and no multiple of a vector's width.
ENVS = 37
sim = bs.Simulation("quadruped", num_envs=ENVS, policy="random", episode_length=15, history=1.0)
history = sim.history
sim.batch.end_episodes(np.arange(0, ENVS, 3))
sim.step(4)
sim.batch.end_episodes(np.arange(1, ENVS, 3))
sim.step(36)
old = history.snapshot()
old.save(sys.argv[1])

for source, env in ((history, 36), (bs.open(sys.argv[1]), 4)):
    twin = bs.branch(source, env, 10, num_envs=ENVS, history=1.0)
    twin.step(30)
    for name in old.channels:
        assert twin.history.read(name, env).tobytes() == old.read(name, env, range(10, 41)).tobytes(), (name, env)
    # XLA rounds the last few envs, which do not fill a vector, differently from the others.
    assert np.abs(twin.history.read("qpos") - old.read("qpos", env, range(10, 41))).max() < 1e-4

sim.rewind(10)
sim.batch.noise = Noise.of(0.3, 0.1, history.dt)
sim.step(30)
noisy = history.snapshot()
assert (noisy.read("action", steps=11) != old.read("action", steps=11)).all()
sim.rewind(17)
for count in (1, 22):
    sim.step(count)
for name in old.channels:
    assert history.read(name).tobytes() == noisy.read(name).tobytes(), name

box = mujoco.MjModel.from_xml_string(BOX.format(""))
sim = bs.Simulation(box, backend="warp", num_envs=5, reset_noise=1.0, episode_length=15)
sim.step(25)
old = sim.history.read("qpos")
sim.rewind(3)
sim.step(22)
assert sim.history.read("qpos").tobytes() == old.tobytes()
"""


def test_a_branch_and_a_rewind_with_control_noise_repeat_every_bit_under_xlas_own_flags(tmp_path):
    """The rest of the suite compiles without optimising and without fused multiply-adds."""
    with Command(
        tmp_path,
        tmp_path / "run",
        program=("-c", AS_USERS_RUN_IT),
        warp=True,
        XLA_FLAGS="",
        JAX_PLATFORMS="cpu",
    ) as command:
        assert command.process.wait(800) == 0, command.output


def test_a_rewind_restores_state_that_is_in_no_channel():
    class Remembering(Counter):
        def reset(self, rng):
            info = {"key": jax.random.wrap_key_data(rng), "lagged": 0, "older": 0.0}
            return super().reset(rng)._replace(info=info)

        def step(self, state, action):
            key, draw = jax.random.split(state.info["key"])
            info = {"key": key, "lagged": jax.random.normal(draw), "older": state.info["lagged"]}
            data = state.data.replace(xpos=state.data.xpos + state.info["older"])
            return state._replace(data=data.replace(qpos=state.data.xpos[1, :1]), info=info)

    sim = bs.Simulation(Remembering(), num_envs=2)
    sim.step(12)
    old = sim.history.read("qpos")
    assert len(np.unique(old)) > 12
    sim.rewind(-6)
    sim.step(5)
    assert bits(sim.history.read("qpos")) == bits(old)
