"""More cases of the half `tune`. They were held out once, and the method was then tuned on them."""

import collections

import mujoco
import numpy as np
import onnx
from onnx import numpy_helper

from tests.deployments.cases import Cases
from tests.deployments.script import Go1, Quadruped

CASES = Cases("tune")
correct, mistake = CASES.correct, CASES.mistake

ORDER = r"swapped|order|permut|shuffl"
GYRO = r"angular|gyro|ang_vel"
ACTION = r"action|target|output"
SCALE = r"scale|times|factor|multipl"
PD_LAW = r"\bPD\b|torque|servo|controller"

# Correct scripts.


@correct
class QuadrupedRestarted(Quadruped):
    """Starts at an angle to the x axis, and starts again after every 45 calls."""

    def reset(self):
        super().reset()
        self.data.qpos[3:7] = np.cos(0.4), 0, 0, np.sin(0.4)

    def control(self, step):
        if step and step % (45 * self.decimation) == 0:
            self.reset()
        super().control(step)


@correct
class QuadrupedNormalisedByTheScript(Quadruped):
    """Its file has only the network, so it applies training's normaliser itself."""

    policy_file = "without_normaliser.onnx"

    def __init__(self, folder):
        super().__init__(folder)
        weights = onnx.load(folder / "policy.onnx").graph.initializer
        self.weights = {each.name: numpy_helper.to_array(each) for each in weights}

    def infer(self, obs):
        return super().infer((obs - self.weights["mean"]) / self.weights["std"])


@correct
class Go1StandingFirst(Go1):
    """Faces another way, and holds the default pose for half a second before the first call."""

    def run(self, calls):
        self.data.qpos[3:7] = np.cos(1.0), 0, 0, np.sin(1.0)
        for _ in range(100):
            self.actuate()
            mujoco.mj_step(self.model, self.data)
        super().run(calls)


@correct
class Go1WithSafetyLimits(Go1):
    """Clips at 100, as legged_gym does, and keeps the torques within training's limits."""

    def infer(self, obs):
        return np.clip(super().infer(np.clip(obs, -100, 100)), -100, 100)

    def torques(self):
        limits = np.tile([23.7, 23.7, 35.55], 4)
        return np.clip(super().torques(), -limits, limits)


# Observations.


@mistake(ORDER, r"hip|thigh|calf")
class JointsInIsaacLabsOrder(Go1):
    """Observes all the hips, then all the thighs, and then all the calves."""

    def joint_pos(self):
        return super().joint_pos().reshape(4, 3).T.ravel()

    def joint_vel(self):
        return super().joint_vel().reshape(4, 3).T.ravel()


@mistake(ORDER + r"|moved|shifted|another place", r"command|joint|F[LR]_")
class CommandBeforeTheJoints(Go1):
    terms = ("lin_vel", "ang_vel", "gravity", "command", "joint_pos", "joint_vel", "last_action")


@mistake(GYRO, r"frame|rotat|twice")
class GyroRotatedTwice(QuadrupedRestarted):
    """Takes `qvel[3:6]` to be in the world's frame."""

    def ang_vel(self):
        return self.to_body(super().ang_vel())


@mistake(r"gravity", r"invers|transpos|conjugat|(wrong|other|opposite) (way|direction)")
class GravityRotatedTheWrongWay(Go1):
    def gravity(self):
        return self.data.site("imu").xmat.reshape(3, 3) @ [0, 0, -1]


@mistake(r"gravity", r"9\.8|m/s")
class GravityNotOfUnitLength(Quadruped):
    def gravity(self):
        return self.to_body(self.model.opt.gravity)


@mistake(r"quaternion", r"x,? ?y,? ?z,? ?w|order|\bw (first|last)|scalar")
class QuaternionGivenToScipy(Go1):
    """SciPy takes MuJoCo's w for x, and its z for w."""

    def read_quat(self):
        return np.roll(super().read_quat(), 1)


@mistake(r"action", SCALE, r"0\.25|\b4\b")
class LastActionScaled(Quadruped):
    def last_action(self):
        return self.action_scale * self.action


@mistake(
    r"linear|lin_vel|velocity", r"zero|constant|always|never changes|missing|left out|\b0\b(?!\.\d)"
)
class NoVelocityEstimate(Quadruped):
    def lin_vel(self):
        return np.zeros(3)


@mistake(
    r"clock|phase|period|frequency|cycle", r"0\.36|360 ms|2\.7[78]|2\.8 Hz", r"0\.8|800 ms|1\.25"
)
class ClockOfAnotherGait(Quadruped):
    stride_seconds = 0.8


@mistake(
    r"delay|\blate|\blag|\bold|stale|\bago\b", r"joint|F[LR]_", r"\b(2|two)\b|\b4[05] ms|0\.04"
)
class JointsReadTwoCallsLate(Go1):
    def reset(self):
        super().reset()
        self.messages = collections.deque(maxlen=3)

    def observe(self):
        self.messages.append((super().joint_pos(), super().joint_vel()))
        return super().observe()

    def joint_pos(self):
        return self.messages[0][0]

    def joint_vel(self):
        return self.messages[0][1]


@mistake(r"filter|smooth|low-pass|averag", GYRO)
class GyroFiltered(Go1):
    gyro = 0.0

    def ang_vel(self):
        self.gyro = 0.5 * self.gyro + 0.5 * super().ang_vel()
        return self.gyro


@mistake(
    r"history|frames", r"same|repeat|cop(y|ies)|identical|(only|always) the (newest|current|latest)"
)
class HistoryOfOneFrame(Go1):
    """Appends the same buffer each time, so every frame of the history is the newest."""

    def reset(self):
        super().reset()
        self.buffer = {}

    def remember(self, frame):
        self.buffer.update(frame)
        super().remember(self.buffer)


# Actions.


@mistake(r"sign|negat|opposite|flipped|invert|revers", ACTION, r"roll_[fh]r")
class RightRollsMirrored(Quadruped):
    def targets(self, action):
        return super().targets(action * np.tile([1, 1, 1, -1, 1, 1], 2))


@mistake(SCALE, ACTION, r"hip", r"0\.37", r"0\.18[67]|0\.19|half|0\.5\b")
class HipsScaledDown(Go1):
    """Keeps the `hip_scale_reduction` of the script that it was copied from."""

    action_scale = Go1.action_scale * np.tile([0.5, 1, 1], 4)


@mistake(r"default|offset", ACTION, r"0\.8|1\.6")
class PoseNotAdded(Quadruped):
    def targets(self, action):
        return self.action_scale * action


@mistake(r"clip|clamp|limit", ACTION + r"|ctrl", r"knee")
class KneeTargetsLimitedByTheModel(Quadruped):
    def edit_model(self, model):
        knees = [model.actuator(name).id for name in self.joints[2::3]]
        model.actuator_ctrllimited[knees], model.actuator_ctrlrange[knees] = True, (-1.75, -1.45)


@mistake(r"\bk[dv]\b|damping", r"\b0\.(5|49)", r"\b1\.01|\b2\.2[78]|\b2\.3\b")
class OneDampingGainForAll(Go1):
    kd = 0.5


@mistake(PD_LAW, r"once|\bheld|\bholds|(each|every|per) (call|physics step|control step)|\b50 Hz")
class TorquesOncePerCall(Go1):
    def control(self, step):
        if step % self.decimation == 0:
            super().control(step)


@mistake(
    r"motor|torque", r"\bPD\b|servo|(position|angle|target)s? .*\b(as|to|into) .*(torque|motor)"
)
class TargetsSentToMotors(Go1):
    def actuate(self):
        self.data.ctrl[self.ctrl_ids] = self.target


# The rate, the model and the policy.


@mistake(r"\b50 Hz|\b20 ms|0\.02 s", r"\b200 Hz|\b5 ms|0\.005 s")
class PolicyAtEveryPhysicsStep(Go1):
    decimation = 1


@mistake(r"damping|\bk[dv]\b", r"\b2\b(?!\.\d*[1-9])|\b3\.01|\b4\.2[78]")
class JointDampingOfAnotherFile(Go1):
    def edit_model(self, model):
        model.dof_damping[6:] = 2.0


@mistake(r"friction", r"foot|feet|floor|ground|slid|contact", r"0\.15")
class SlipperyFeet(Quadruped):
    def edit_model(self, model):
        for leg in ("fl", "fr", "hl", "hr"):
            model.geom(f"foot_{leg}").friction[0] = 0.15


@mistake(
    r"(torque|force|effort).*(limit|range|clip)|(limit|clip).*(torque|force|effort)",
    r"\b35\b",
    r"\b12\b",
)
class WeakerMotors(Quadruped):
    def edit_model(self, model):
        model.actuator_forcerange[:] = -12, 12


@mistake(r"normali[sz]")
class NormalisedTwice(QuadrupedNormalisedByTheScript):
    policy_file = "policy.onnx"
