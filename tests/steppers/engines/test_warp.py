"""What only Warp has: shared buffers that can overflow, a workspace, and sleep."""

import functools

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from batchstudio.history.schema import state
from batchstudio.rl.tasks.physics import ModelTask

pytestmark = pytest.mark.slow

# The box lands on its four corners within ten steps.
BOX = """
<mujoco>
  <option timestep="0.01">{}</option>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body pos="0 0 .12"><freejoint/><geom type="box" size=".1 .1 .1" mass="1"/></body>
  </worldbody>
</mujoco>
"""
LIFT = np.array([[0.0] * 6, [0, 0, 300.0, 0, 0, 0]])


def boxes(flags="", **options):
    return bs.Simulation(
        mujoco.MjModel.from_xml_string(BOX.format(flags)), backend="warp", **options
    )


def test_buffers_grow_with_the_batch_and_keep_their_addresses():
    # Warp's own default is 48 contacts, whatever the batch.
    sim = boxes(num_envs=30)

    def addresses():
        return [a.unsafe_buffer_pointer() for a in jax.tree.leaves(sim.batch._memory) if a.size]

    before = addresses()
    sim.step(20)
    sim.step(1)
    assert len(before) > 100
    assert addresses() == before
    assert not sim.history.read("health").any()
    assert len(sim.history.frame(29).contacts) == 4


@pytest.mark.parametrize(
    ("sizes", "bit", "advice"),
    [
        ({"naconmax": 3}, 4, "contacts dropped: raise --naconmax above 3"),
        ({"njmax": 7}, 8, "constraints dropped: raise --njmax above 7"),
    ],
)
def test_an_overflow_marks_its_own_rows_and_names_the_option(show, capfd, sizes, bit, advice):
    sim = boxes(num_envs=1, **sizes)
    sim.step(12)
    sim.batch.set_overrides(0, xfrc_applied=LIFT)
    sim.step(8)
    health = sim.history.read("health").ravel().tolist()
    assert (health[2], health[11], health[20]) == (0, bit, 0)
    window = show(sim.history)
    window.until(lambda: advice in window.app.status)
    assert "overflow" not in "".join(capfd.readouterr())


def test_every_overflow_bit_has_a_meaning():
    from mujoco.mjx.third_party.mujoco_warp import OverflowType

    assert set(state.HEALTH_OF_OVERFLOW) == {bit.name for bit in OverflowType}


def test_a_height_field_that_is_too_fine_is_unhealthy_and_no_buffer_is_blamed(show):
    field = (
        '<asset><hfield name="fine" nrow="60" ncol="60" size=".2 .2 .01 .1"/></asset><worldbody>'
    )
    xml = (
        BOX.format("")
        .replace("<worldbody>", field)
        .replace('type="plane" size="0 0 1"', 'type="hfield" hfield="fine"')
    )
    sim = bs.Simulation(mujoco.MjModel.from_xml_string(xml), backend="warp", num_envs=1)
    sim.step(12)
    assert sim.history.read("health").ravel()[[1, 12]].tolist() == [0, 4 | 32]
    window = show(sim.history)
    window.until(lambda: "contacts dropped: give the height field" in window.app.status)
    assert "--naconmax" not in window.app.status


def test_a_probe_marks_only_the_rows_that_overflowed():
    model = mujoco.MjModel.from_xml_string(BOX.format(""))
    step = jax.jit(jax.vmap(functools.partial(mjx.step, mjx.put_model(model, impl="warp"))))
    data = jax.vmap(lambda _: mjx.make_data(model, impl="warp", njmax=7))(np.arange(1))
    over = []
    with bs.Probe(model, "boxes") as probe:
        for force in [0.0] * 12 + [300.0] * 8:
            data = step(data.replace(xfrc_applied=data.xfrc_applied.at[:, 1, 2].set(force)))
            probe.record(data)
            over.append(int(data._impl.nefc[0]) > 7)
        assert data._impl.overflow[0] and sum(over) > 2 and not over[-1]
        assert probe.history().read("health").ravel().tolist() == [8 * each for each in over]


def test_a_probe_marks_an_overflow_that_it_cannot_count_once_in_each_episode():
    model = mujoco.MjModel.from_xml_string(BOX.format(""))
    data = jax.vmap(lambda _: mjx.make_data(model, impl="warp"))(np.arange(1))
    height_field = data.tree_replace({"_impl.overflow": data._impl.overflow + 32})
    with bs.Probe(model, "boxes") as probe:
        for step in range(7):
            probe.record(height_field if step else data, done=[step % 3 == 2])
        assert probe.history().read("health").ravel().tolist() == [0, 36, 0, 36, 0, 0, 36]


def test_deterministic_reaches_warp_in_a_simulation_and_in_a_branch_of_its_recording(
    tmp_path, monkeypatch
):
    def step(model, data, step=mjx.step):
        modes.append(model.opt._impl.deterministic)
        return step(model, data)

    modes = []
    monkeypatch.setattr(mjx, "step", step)
    sim = boxes(num_envs=2, deterministic=True)
    sim.step(15)
    sim.history.save(tmp_path / "run")
    twin = bs.branch(bs.open(tmp_path / "run"), 1, 5, num_envs=2)
    twin.step(10)
    assert len(modes) >= 2 and set(modes) == {7}
    monkeypatch.undo()
    np.testing.assert_array_equal(twin.history.read("qpos", 1, 10), sim.history.read("qpos", 1, 15))
    bs.branch(sim, 1, 5, backend="mjx").history.save(tmp_path / "other")
    assert bs.branch(bs.open(tmp_path / "other"), 0).history.steps == range(1)
    with pytest.raises(bs.Error, match="is for the warp backend"):
        bs.Simulation("cartpole", deterministic=True)


def test_a_rewind_is_exact_for_a_task_that_reads_derived_quantities():
    class Hovering(ModelTask):
        def step(self, state, action):
            pull = 100 * (0.5 - state.data.xpos[1, 2])
            data = state.data.replace(qfrc_applied=state.data.qfrc_applied.at[2].set(pull))
            return state._replace(data=mjx.step(self.mjx_model, data))

    model = mujoco.MjModel.from_xml_string(BOX.format(""))
    sim = bs.Simulation(Hovering(model, "warp", None, 0.3), num_envs=2, episode_length=9)
    sim.step(20)
    old = sim.history.read("qpos")
    sim.rewind(5)
    sim.step(15)
    assert sim.history.read("qpos").tobytes() == old.tobytes()


def test_a_rewind_to_a_sleeping_row_is_exact():
    sim = boxes('<flag sleep="enable"/>', num_envs=2)

    def run_on():
        sim.step(5)
        sim.batch.set_overrides(1, xfrc_applied=LIFT)
        sim.step(5)
        sim.batch.clear_overrides()
        sim.step(5)
        return sim.history.snapshot()

    sim.step(120)
    first = run_on()
    assert (first.read("tree_asleep", steps=120) >= 0).all()
    assert (first.read("tree_asleep", steps=135) >= 0).ravel().tolist() == [True, False]
    sim.rewind(120)
    second = run_on()
    for name in first.channels:
        assert second.read(name).tobytes() == first.read(name).tobytes(), name


@pytest.mark.gpu
@pytest.mark.warp
def test_with_deterministic_a_rewind_repeats_every_bit():
    sim = boxes(num_envs=1024, reset_noise=1.0, deterministic=True)
    sim.step(100)
    old = sim.history.read("qpos")
    sim.rewind(5)
    sim.step(95)
    assert sim.history.read("qpos").tobytes() == old.tobytes()


@pytest.mark.gpu
@pytest.mark.warp
def test_the_graph_is_not_captured_again():
    from warp._src.jax import ffi

    def captures():
        sim.wait()
        return sum(len(each.captures) for each in ffi._FFI_CALLABLE_REGISTRY.values())

    sim = boxes(num_envs=1024)
    sim.step(10)
    sim.step(10)
    before = captures()
    for count in range(1, 30):
        sim.step(count)
        sim.history.frame(count)
    assert captures() == before > 0
