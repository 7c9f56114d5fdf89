"""Mistakes and correct scripts that were written after the method was fixed, without reading it."""

import collections

import mujoco
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from scipy.spatial.transform import Rotation

from tests.deployments.cases import Cases
from tests.deployments.patterns import (
    ACTION,
    DELAY,
    FILTER,
    GYRO,
    LINEAR,
    OFFSET,
    ORDER,
    SCALE,
    SIGN,
)
from tests.deployments.script import FromCallback, Go1, Quadruped
from tests.deployments.tune import (
    Go1InFinerSteps,
    Go1WithServos,
    QuadrupedInFinerSteps,
    QuadrupedWithMotors,
)
from tests.deployments.tune_actions import QuadrupedNormalisedByTheScript
from tests.deployments.tune_observations import Go1StandingFirst, QuadrupedRestarted

CASES = Cases("held")
correct, mistake = CASES.correct, CASES.mistake

ANGLES = r"position|angle|joint_pos|qpos"
ZERO = r"\b0(\.0+)?\b(?!\.\d)|\bzero|\bno\b|\bnone\b|missing|lacks"

# Correct scripts.


@correct
class QuadrupedRisingFirst(QuadrupedWithMotors):
    """Starts crouched, and moves to the default pose in one second before the first call."""

    def run(self, calls):
        crouch = np.tile([0.0, 1.2, -2.4], 4)
        self.data.qpos[2], self.data.qpos[self.qpos_ids] = 0.17, crouch
        for target in np.linspace(crouch, self.default_pose, 200):
            self.target = target
            self.actuate()
            mujoco.mj_step(self.model, self.data)
        super().run(calls)


@correct
class QuadrupedWarmedUp(Quadruped):
    """Calls the network on zeros before its loop, since the first calls are slow."""

    def run(self, calls):
        for _ in range(3):
            self.infer(np.zeros(50))
        super().run(calls)


@correct
class QuadrupedSidewaysWithNoisySensors(FromCallback, QuadrupedWithMotors):
    timestep, decimation = 0.0025, 8
    reads_sensors = is_noisy = True

    def command(self):
        return np.array([0.0, -0.2, 0.0])


@correct
class Go1WithinTrainingsRange(Go1):
    """Its feet and its centre of mass are not the nominal ones, but training drew such values."""

    def edit_model(self, model):
        model.body("trunk").ipos += 0.005, -0.005, 0.005
        for leg in ("FR", "FL", "RR", "RL"):
            model.geom(f"{leg}_foot_collision").friction[0] = 0.7


@correct
class Go1RestartedWithServos(Go1WithServos):
    """Starts again after every 60 calls, each time with another heading."""

    def reset(self):
        super().reset()
        half_yaw = self.rng.uniform(-1.5, 1.5)
        self.data.qpos[3:7] = np.cos(half_yaw), 0, 0, np.sin(half_yaw)
        mujoco.mj_forward(self.model, self.data)

    def control(self, step):
        if step and step % (60 * self.decimation) == 0:
            self.reset()
        super().control(step)


# Observations.


@mistake(ORDER + r"|moved|shifted|another place", r"gravity", r"command|obs\[9")
class CommandBeforeGravity(Quadruped):
    terms = ("ang_vel", "lin_vel", "command", "gravity", *Quadruped.terms[4:])


@mistake(ORDER, r"RR_|RL_|rear|hind")
class RearEncodersCrossed(Go1):
    """Its table of the sensors has the two rear legs the other way round. The motors' is right."""

    table = np.r_[0:6, 9:12, 6:9]

    def read_angles(self):
        return super().read_angles()[self.table]

    def read_rates(self):
        return super().read_rates()[self.table]


@mistake(SIGN, GYRO + r"|pitch rate", r"\by\b|pitch|obs\[1[036]\b")
class PitchRateOfTheOtherSign(Go1):
    def ang_vel(self):
        return super().ang_vel() * [1, -1, 1]


@mistake(SCALE, LINEAR, r"\b2(\.0\d*)?\b(?!\.\d)|\b1\.9[5-9]|\b0\.(5|49)|half|twice")
class LinearVelocityNotScaled(Quadruped):
    scales = Quadruped.scales | {"lin_vel": 1.0}


@mistake(r"degree", ANGLES)
class AnglesInDegrees(Go1):
    def joint_pos(self):
        return np.degrees(super().joint_pos())


@mistake(OFFSET, r"knee_hr", r"0\.1[45]|1\.7[45]")
class OneEncoderZeroedBadly(Quadruped):
    def read_angles(self):
        return super().read_angles() + np.r_[np.zeros(11), 0.15]


@mistake(
    LINEAR, r"invers|transpos|conjugat|(wrong|other|opposite) (way|direction)|body to (the )?world"
)
class VelocityRotatedTheWrongWay(QuadrupedRestarted):
    """Multiplies the world's velocity by the torso's rotation, and not by its transpose."""

    def lin_vel(self):
        return Rotation.from_quat(np.roll(self.read_quat(), -1)).apply(self.data.qvel[:3].copy())


@mistake(r"quaternion", r"x,? ?y,? ?z,? ?w|order|\bw (first|last)|scalar")
class QuaternionOfARosMessage(Go1StandingFirst):
    """Gets x, y, z, w from its IMU's driver, and gives them to a formula that wants w first."""

    def read_quat(self):
        return np.roll(super().read_quat(), -1)


@mistake(r"euler|roll.*pitch|pitch.*roll", r"gravity")
class YawPitchAndRollForGravity(Go1):
    def gravity(self):
        return Rotation.from_quat(np.roll(self.read_quat(), -1)).as_euler("ZYX")


@mistake(r"history|frames", ORDER + r"|newest|oldest|revers")
class HistoryRolledTheWrongWay(Go1):
    """Rolls by 1 in place of -1 before it writes the last frame, so the older two change places."""

    def remember(self, frame):
        if self.frames:
            self.frames.rotate(1)
            self.frames[-1] = frame
        else:
            super().remember(frame)


@mistake(DELAY, GYRO + r"|gravity|\bIMU", r"\b(3|three)\b(?![]:])|\b60 ms|0\.06")
class ImuThreeCallsLate(Quadruped):
    def reset(self):
        super().reset()
        self.messages = collections.deque(maxlen=4)

    def observe(self):
        self.messages.append((super().ang_vel(), super().gravity()))
        return super().observe()

    def ang_vel(self):
        return self.messages[0][0]

    def gravity(self):
        return self.messages[0][1]


@mistake(FILTER, ANGLES)
class AnglesFiltered(Go1):
    angles = 0.0

    def joint_pos(self):
        self.angles = 0.75 * self.angles + 0.25 * super().joint_pos()
        return self.angles


# Actions.


@mistake(ORDER, ACTION, r"roll_|hip_|knee_")
class ActionsTakenToBeInIsaacLabsOrder(Quadruped):
    """Keeps the table of a policy that gave all the rolls, then the hips, and then the knees."""

    def targets(self, action):
        return super().targets(action.reshape(3, 4).T.ravel())


@mistake(SIGN, ACTION, r"thigh")
class ThighsDrivenTheOtherWay(Go1):
    def targets(self, action):
        return super().targets(action * np.tile([1, -1, 1], 4))


@mistake(SCALE, ACTION, r"0\.37", r"0\.25|0\.67")
class OneActionScaleForAll(Go1):
    action_scale = 0.25


@mistake(OFFSET, r"hip_h[lr]|hind|rear", r"\b0\.(8|79|2|19)")
class HindHipsOfUnitreesPose(Quadruped):
    """Its one default pose has 1.0 for the hind hips, in the observation and in the targets."""

    default_pose = np.r_[Quadruped.default_pose[:6], np.tile([0.0, 1.0, -1.6], 2)]


@mistake(ACTION, r"relative|(current|present|measured) (joint )?(pos|angle)")
class TargetsFromTheEncoders(Go1WithServos):
    def targets(self, action):
        return self.read_angles() + self.action_scale * action


@mistake(r"clip|clamp|limit|saturat", ACTION, r"\b1\.(2|19)|\b0\.3\b")
class ActionsClippedAtTheNetwork(Quadruped):
    """Clips right after the call, so the last action in the observation is clipped too."""

    def infer(self, obs):
        return np.clip(super().infer(obs), -1.2, 1.2)


@mistake(FILTER, ACTION + r"|ctrl")
class TargetsFilteredAtEachPhysicsStep(Quadruped):
    sent = Quadruped.default_pose

    def actuate(self):
        self.sent = 0.85 * self.sent + 0.15 * self.target
        self.data.ctrl[self.ctrl_ids] = self.sent


@mistake(DELAY, ACTION, r"\b30 ms|0\.03\b|\b15 (physics |sub)?steps|\b1\.5\b")
class TargetsOverASlowLink(Go1InFinerSteps):
    """Its PD law gets each target after 30 ms."""

    def reset(self):
        super().reset()
        self.link = collections.deque([self.target], maxlen=16)

    def torques(self):
        self.link.append(self.target)
        angles, rates = self.data.qpos[self.qpos_ids], self.data.qvel[self.qvel_ids]
        return self.kp * (self.link[0] - angles) - self.kd * rates


@mistake(r"\bk[dv]\b|damping", r"\b1\.01|\b2\.2[78]|\b2\.3\b", ZERO)
class ServosWithoutDamping(Go1WithServos):
    """Its `position` actuators have a `kp` and no `kv`."""

    def edit_model(self, model):
        model.actuator_biasprm[:, 2] = 0


@mistake(r"\bkp\b|stiffness|gain", r"knee", r"\b(90|89\.9)", r"\b(130|129\.9)")
class StifferKneesInTheScript(QuadrupedWithMotors):
    kp = np.tile([90.0, 90.0, 130.0], 4)


# The rate, the model and the policy.


@mistake(r"\b50 Hz|\b20 ms|0\.02 s", r"\b100 Hz|\b10 ms|0\.01 s")
class PolicyAtAHundredHertz(QuadrupedInFinerSteps):
    decimation = 5


@mistake(r"mass|weigh|kg", r"torso", r"\b3\.5")
class TorsoWithoutItsBattery(Quadruped):
    def edit_model(self, model):
        model.body("torso").mass = 3.5


@mistake(r"armature", r"0\.004|0\.009", ZERO)
class ArmatureLeftOut(Go1WithServos):
    """mjlab adds the armature in Python, so the robot's bare file has none."""

    def edit_model(self, model):
        model.dof_armature[6:] = 0


@mistake(r"damping|\bk[dv]\b", r"hip", r"\b1\.(5|49)", r"\b(4|3\.99\d*)\b")
class HipsDampedMore(Quadruped):
    def edit_model(self, model):
        for name in self.joints[1::3]:
            model.joint(name).damping = 4


@mistake(
    r"limit|range|clip|clamp|saturat",
    r"torque|force|effort",
    r"\b1(\.0+)?\b(?!\.\d)",
    r"23\.7|35\.[56]",
)
class MotorsWithAUnitRange(Go1):
    """Its motors have the `ctrlrange="-1 1"` of an example, but no gear."""

    def edit_model(self, model):
        model.actuator_ctrllimited[:], model.actuator_ctrlrange[:] = True, (-1, 1)


@mistake(r"friction", r"foot|feet|floor|ground|slid|contact", r"\b2\.5")
class StickyFeet(Go1):
    def edit_model(self, model):
        for leg in ("FR", "FL", "RR", "RL"):
            model.geom(f"{leg}_foot_collision").friction[0] = 2.5


@mistake(
    r"(another|different|wrong|not the \w+|not training's) (policy|checkpoint|network|weights)"
    r"|(policy|network|checkpoint) (is not|differs)"
)
class NeighbouringCheckpoint(Quadruped):
    """Has the same layers and the same normaliser, but its last layer's weights have moved."""

    def __init__(self, folder):
        super().__init__(folder)
        policy = onnx.load(folder / self.policy_file)
        (last,) = (each for each in policy.graph.initializer if each.name == "last")
        weights = numpy_helper.to_array(last)
        moved = weights + self.rng.normal(0, 0.01, weights.shape)
        last.CopyFrom(numpy_helper.from_array(np.float32(moved), "last"))
        options = self.session.get_session_options()
        self.session = onnxruntime.InferenceSession(policy.SerializeToString(), options)


@mistake(r"normali[sz]")
class MeanNotSubtracted(QuadrupedNormalisedByTheScript):
    def __init__(self, folder):
        super().__init__(folder)
        self.weights["mean"] = 0.0
