"""More cases of the half `tune`: how a script starts, and what it observes."""

import collections

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from tests.deployments.cases import Cases
from tests.deployments.patterns import (
    DELAY,
    FILTER,
    GYRO,
    LINEAR,
    OFFSET,
    ORDER,
    RATES,
    SCALE,
    SIGN,
)
from tests.deployments.script import Go1, Quadruped
from tests.deployments.tune import OTHER_SIDE

CASES = Cases("tune")
correct, mistake = CASES.correct, CASES.mistake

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
class Go1StandingFirst(Go1):
    """Faces another way, and holds the default pose for half a second before the first call."""

    def run(self, calls):
        self.data.qpos[3:7] = np.cos(1.0), 0, 0, np.sin(1.0)
        for _ in range(100):
            self.actuate()
            mujoco.mj_step(self.model, self.data)
        super().run(calls)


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


@mistake(FILTER, GYRO)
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


@mistake(FILTER, LINEAR)
class VelocityAveragedOverFiveCalls(Quadruped):
    def reset(self):
        super().reset()
        self.estimates = collections.deque(maxlen=5)

    def lin_vel(self):
        self.estimates.append(super().lin_vel())
        return np.mean(self.estimates, axis=0)
