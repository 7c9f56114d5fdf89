"""An ONNX file that carries mjlab's metadata runs on the task that it describes, and on no other."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from mujoco import mjx

import batchstudio as bs
from tests.support.tasks import Counter

LEG = """
<mujoco>
  <default><geom size=".1" contype="0"/></default>
  <worldbody>
    <body><joint name="robot/hip"/><geom/>
      <body><joint name="robot/toe"/><geom/>
        <body><joint name="robot/knee" damping="{joint_damping}"/><geom/></body>
      </body>
    </body>
  </worldbody>
  <actuator>{actuators}</actuator>
</mujoco>
"""
SERVOS = (
    '<position joint="robot/knee" kp="36" kv="{kv}"/><position joint="robot/hip" kp="16" kv="1"/>'
)
MOTORS = '<motor joint="robot/knee"/><motor joint="robot/hip"/>'
# The toe has no actuator, so mjlab leaves it out of the gains and the scales.
METADATA = {
    "joint_names": "hip,toe,knee",
    "joint_stiffness": "15.895,35.764",
    "joint_damping": "1.012,2.277",
    "default_joint_pos": "0.900,0.000,-1.800",
    "action_scale": "0.373,0.249",
    "observation_names": "joint_pos",
}


class Leg(Counter):
    """Its actuators are in another order than its joints, and it filters and clips its targets."""

    action_size = 2

    def __init__(self, actuators=SERVOS, kv=2.3, joint_damping=0, scale=0.25, pose=(0.9, -1.8)):
        self.xml = LEG.format(actuators=actuators.format(kv=kv), joint_damping=joint_damping)
        super().__init__()
        self.scale, self.pose = np.array([0.37, scale]), np.array(pose)

    def step(self, state, action):
        target = jnp.minimum(self.pose + self.scale * action, 0.9)[::-1]
        data = state.data.replace(ctrl=0.8 * state.data.ctrl + 0.2 * target)
        return state._replace(data=mjx.step(self.mjx_model, data))


def exported(path, **changes):
    """Writes a policy whose action is always (1, 2)."""
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["obs", "w", "b"], ["actions"])],
        "policy",
        [helper.make_tensor_value_info("obs", kind, [1, 3])],
        [helper.make_tensor_value_info("actions", kind, [1, 2])],
        [
            helper.make_tensor("w", kind, [3, 2], [0] * 6),
            helper.make_tensor("b", kind, [2], [1, 2]),
        ],
    )
    model = helper.make_model(graph)
    helper.set_model_props(model, METADATA | changes)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ({}, {}),
        ({"kv": 0, "joint_damping": 2.3}, {}),
        ({"actuators": MOTORS, "scale": 9}, {}),
        ({}, {"joint_stiffness": "1.000,1.000", "joint_damping": "-0.000,-0.000"}),
        ({"pose": (0, 0)}, {}),
        ({"scale": 0.37}, {"action_scale": "0.37"}),
        ({}, {"action_scale": "large", "default_joint_pos": "1,2,3,4"}),
    ],
)
def test_it_runs_on_a_task_that_fits_or_that_cannot_be_compared(tmp_path, task, changes):
    path = exported(tmp_path / "leg.onnx", **changes)
    sim = bs.Simulation(Leg(**task), policy=path, num_envs=1, backend="mujoco")
    sim.step(1)
    assert sim.history.read("action")[1, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("task", "changes", "difference"),
    [
        ({}, {"joint_names": "hip,ankle,knee"}, "joint_names: this task's model has no ankle"),
        ({"scale": 0.5}, {}, "action_scale of 1 of 2 joints: knee has 0.249 in the file and 0.5 "),
        ({"pose": (0.9, -1.5)}, {}, "default_joint_pos of 1 of 2 joints: knee has -1.8 in the f"),
        ({}, {"joint_stiffness": "35,35"}, "joint_stiffness of 1 of 2 joints: hip has 35 in the f"),
        ({"kv": 0.5}, {}, "joint_damping of 1 of 2 joints: knee has 2.277 in the file and 0.5 "),
    ],
)
def test_another_task_is_refused_with_only_what_differs(tmp_path, task, changes, difference):
    with pytest.raises(bs.Error, match="is for another task") as refusal:
        bs.Simulation(Leg(**task), policy=exported(tmp_path / "leg.onnx", **changes))
    _, line, fix = str(refusal.value).splitlines()
    assert difference in line
    assert "observes joint_pos" in fix


def test_a_tasks_own_jit_has_its_physics_after_the_check(tmp_path):
    class Jitted(Leg):
        def __init__(self):
            super().__init__()
            self.physics = jax.jit(lambda data: mjx.step(self.mjx_model, data))

        def step(self, state, action):
            return state._replace(data=self.physics(state.data))

    sim = bs.Simulation(Jitted(), policy=exported(tmp_path / "leg.onnx"), num_envs=1)
    sim.step(3)
    assert sim.history.frame(0).data.time == pytest.approx(0.006)


def test_a_running_simulation_does_not_switch_to_a_file_of_another_task(tmp_path):
    sim = bs.Simulation(Leg(), policy=exported(tmp_path / "a.onnx"), num_envs=1, backend="mujoco")
    with pytest.raises(bs.Error, match="action_scale of 2 of 2 joints"):
        sim.load_checkpoint(exported(tmp_path / "b.onnx", action_scale="1.0"))
    assert sim.batch.task.policy.path.name == "a.onnx"
