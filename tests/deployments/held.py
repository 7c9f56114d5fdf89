"""Mistakes and correct scripts that were written after the method was fixed, without reading it."""

import collections

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from tests.deployments.cases import Cases
from tests.deployments.script import FromCallback, Go1, Quadruped
from tests.deployments.tune import OTHER_SIDE, Go1WithServos
from tests.deployments.tune_more import Go1StandingFirst, QuadrupedNormalisedByTheScript

CASES = Cases("held")
correct, mistake = CASES.correct, CASES.mistake

ORDER = r"swap|order|permut|shuffl|exchang"
SIGN = r"\bsigns?\b|negat|opposite|flipped|invert|revers"
SCALE = r"scale|times|factor|multipl"
OFFSET = r"default|offset|\bbias|\bzero"
DELAY = r"delay|\blate|\blag|\bold|stale|\bago\b|behind"
GYRO = r"angular|gyro|ang_vel"
LINEAR = r"linear|lin_vel|(base|torso|body)('s)? velocity"
RATES = r"veloc|speed|[_q]vel"
ACTION = r"action|target|output"

# Correct scripts.


@correct
class QuadrupedWithinTrainingsRange(Quadruped):
    """Its torso and its feet are not the nominal ones, but training drew such values."""

    def edit_model(self, model):
        model.body("torso").mass *= 1.05
        for leg in ("fl", "fr", "hl", "hr"):
            model.geom(f"foot_{leg}").friction[0] = 0.8


@correct
class QuadrupedDroppedElsewhere(Quadruped):
    """Starts in the air, away from the origin, and counts its gait's phase from another value."""

    height = 0.42

    def reset(self):
        super().reset()
        self.data.qpos[:2] = 3, -2

    def clock(self):
        phase = (0.3 + 0.02 * self.calls / self.stride_seconds) % 1
        return np.array([np.sin(2 * np.pi * phase), np.cos(2 * np.pi * phase)])


@correct
class Go1Shoved(Go1):
    """Is pushed from the side for a tenth of a second in every second."""

    def control(self, step):
        self.data.body("trunk").xfrc_applied[1] = 12.0 * (20 <= step % 200 < 40)
        super().control(step)


@correct
class Go1WithFreshSensors(Go1):
    """Calls `mj_forward` before it reads, and takes gravity from the IMU's rotation matrix."""

    def observe(self):
        mujoco.mj_forward(self.model, self.data)
        return super().observe()

    def gravity(self):
        return -self.data.site("imu").xmat[6:]


@correct
class Go1BackwardsAtOneKilohertz(FromCallback, Go1WithServos):
    """Ramps its command up to a backward turn."""

    timestep, decimation = 0.001, 20

    def command(self):
        return min(self.data.time, 1.0) * np.array([-0.6, 0.0, -0.3])


# Observations.


@mistake(ORDER + r"|moved|another place", r"position|angle|joint_pos", RATES)
class RatesBeforeAngles(Go1):
    terms = ("lin_vel", "ang_vel", "gravity", "joint_vel", "joint_pos", "last_action", "command")


@mistake(ORDER, RATES, r"[FR][LR]_|left")
class OnlyRatesInTheModelsOrder(Go1):
    """Maps the positions to the policy's order, and forgets the velocities."""

    def joint_vel(self):
        return super().joint_vel()[OTHER_SIDE]


@mistake(SIGN, RATES, r"knee")
class KneeRatesInTheMotorsDirection(Quadruped):
    def joint_vel(self):
        return super().joint_vel() * np.tile([1, 1, -1], 4)


@mistake(SCALE, GYRO, r"0\.2[45]|\b4\b|quarter")
class GyroScaledAsInLeggedGym(Go1):
    def ang_vel(self):
        return 0.25 * super().ang_vel()


@mistake(RATES, r"\brpm\b|per minute|9\.5[45]?|0\.4[78]")
class RatesInRevolutionsPerMinute(Quadruped):
    def joint_vel(self):
        return super().joint_vel() * 60 / (2 * np.pi)


@mistake(OFFSET, r"hip", r"0\.(1|09|2|19)")
class PoseSubtractedInTheModelsOrder(Go1):
    """The hips' default angles have the other side's sign, in the observation only."""

    def joint_pos(self):
        return self.read_angles() - self.default_pose[OTHER_SIDE]


@mistake(GYRO, r"world|global")
class GyroInTheWorld(Go1StandingFirst):
    """Gets what a `frameangvel` sensor gives."""

    def ang_vel(self):
        return self.data.site("imu").xmat.reshape(3, 3) @ super().ang_vel()


@mistake(r"quaternion", r"x,? ?y,? ?z,? ?w|order|\bw (first|last)|scalar", r"veloc|lin_vel")
class VelocityRotatedByScipy(Quadruped):
    """Gravity is right, but the linear velocity goes through a library that wants w last."""

    def lin_vel(self):
        return Rotation.from_quat(self.read_quat()).inv().apply(self.data.qvel[:3])


@mistake(
    r"history",
    r"newest|oldest|revers|opposite order",
    r"\b(by|each|whole|per) (term|frame|step|observation)|interleav",
)
class WholeFramesPushedInFront(Go1):
    """Keeps one vector, as in `obs = np.concatenate([frame, obs[:-48]])`."""

    def stack(self):
        frames = reversed(self.frames)
        return np.concatenate([frame[name] for frame in frames for name in self.terms])


@mistake(DELAY + r"|before last|earlier", r"action", r"\b(1|one|2|two)\b|\b[24]0 ms|0\.0[24]")
class LastActionOneCallTooOld(Quadruped):
    """Copies the action to `last_action` before the call, when it should after."""

    older = np.zeros(12)

    def last_action(self):
        value, self.older = self.older, self.action
        return value


@mistake(r"filter|smooth|low-pass|averag", LINEAR)
class VelocityAveragedOverFiveCalls(Quadruped):
    def reset(self):
        super().reset()
        self.estimates = collections.deque(maxlen=5)

    def lin_vel(self):
        self.estimates.append(super().lin_vel())
        return np.mean(self.estimates, axis=0)


# Actions.


@mistake(ORDER, r"_h[lr]|hind|rear|right|_fr")
class LegsListedSideBySide(Quadruped):
    """Its one list of joints has both left legs first, for the observation and the targets."""

    joints = tuple(
        f"{part}_{leg}" for leg in ("fl", "hl", "fr", "hr") for part in ("roll", "hip", "knee")
    )


@mistake(SIGN, ACTION, r"RL_calf")
class OneMotorTurnsTheOtherWay(Go1WithServos):
    def targets(self, action):
        return super().targets(action * np.r_[np.ones(11), -1])


@mistake(SCALE, ACTION, r"0\.25|\b4\b|quarter", r"0\.06[23]|\b4\b|quarter|0\.25 times|twice")
class ActionScaledTwice(Quadruped):
    def targets(self, action):
        return super().targets(self.action_scale * action)


@mistake(OFFSET, ACTION, r"hip", r"0\.(1|09)")
class TargetsAroundAnotherKeyframe(Go1):
    """Adds the actions to a keyframe whose hips are at zero. The observation is right."""

    def targets(self, action):
        return np.tile([0.0, 0.9, -1.8], 4) + self.action_scale * action


@mistake(ACTION, r"relative|accumul|integrat|increment|(previous|last|earlier) target")
class TargetsAccumulated(Go1):
    """Takes each action to be a change of the last target."""

    def targets(self, action):
        return self.target + self.action_scale * action


@mistake(r"clip|clamp|limit|saturat", ACTION)
class TargetsKeptNearThePose(Go1):
    """A guard from the first trials keeps each target within 0.1 rad of the default pose."""

    def targets(self, action):
        return np.clip(super().targets(action), self.default_pose - 0.1, self.default_pose + 0.1)


@mistake(DELAY, ACTION + r"|ctrl", r"\b15 ms|0\.015|\b(3|three) (physics |sub)?steps|0\.75")
class TargetsThreePhysicsStepsLate(Quadruped):
    def reset(self):
        super().reset()
        self.sent = collections.deque([self.target], maxlen=4)

    def actuate(self):
        self.sent.append(self.target)
        self.data.ctrl[self.ctrl_ids] = self.sent[0]


@mistake(r"\bkp\b|stiffness|gain", r"\b(90|89\.9)", r"\b(40|39\.9)")
class SofterServosInTheModel(Quadruped):
    def edit_model(self, model):
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = 40, -40


# The rate, the model and the policy.


@mistake(r"\b50 Hz|\b20 ms|0\.02 s", r"\b40 Hz|\b25 ms|0\.025 s")
class CounterOffByOne(Go1):
    """Calls the policy when its counter is above the decimation, and not when it reaches it."""

    decimation = 5


@mistake(r"mass|weigh|kg", r"calf|calves")
class CalvesOfAnotherRobot(Go1):
    def edit_model(self, model):
        for leg in ("FR", "FL", "RR", "RL"):
            model.body(f"{leg}_calf").mass = 0.6


@mistake(r"damping|\bk[dv]\b", r"\b1\.(5|49)", r"\b0\.(1|09)")
class JointDampingLostInAnExport(Quadruped):
    def edit_model(self, model):
        model.dof_damping[6:] = 0.1


@mistake(r"range|limit", r"knee", r"1\.7|1\.2")
class KneesWithAShorterRange(Quadruped):
    def edit_model(self, model):
        for name in self.joints[2::3]:
            model.joint(name).range = -1.7, -1.2


@mistake(r"friction", r"joint|loss|dry|[FR][LR]_", r"\b0\.(8|79)")
class DryFrictionInTheJoints(Go1):
    def edit_model(self, model):
        model.dof_frictionloss[6:] = 0.8


@mistake(r"normali[sz]")
class NormalisedByTheVariance(QuadrupedNormalisedByTheScript):
    """Takes the checkpoint's running variance for the standard deviation."""

    def __init__(self, folder):
        super().__init__(folder)
        self.weights["std"] = self.weights["std"] ** 2
