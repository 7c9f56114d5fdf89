"""The correct scripts, and the mistakes that were known while the method was written."""

import numpy as np

from tests.deployments.cases import Cases
from tests.deployments.script import FromCallback, Go1, Quadruped

CASES = Cases("tune")
correct, mistake = CASES.correct, CASES.mistake

ORDER = r"swapped|order"
VELOCITY = r"vel|speed|rate"
OTHER_SIDE = np.r_[3:6, 0:3, 9:12, 6:9]

# Correct scripts.

correct(Quadruped)
correct(Go1)


@correct
class QuadrupedFromSensors(Quadruped):
    reads_sensors = True


@correct
class QuadrupedFromCallback(FromCallback, Quadruped):
    reads_sensors = True


@correct
class QuadrupedWithMotors(Quadruped):
    model_file = "motors.xml"


@correct
class QuadrupedDampedByTheScript(QuadrupedWithMotors):
    kd = 1.5

    def edit_model(self, model):
        model.dof_damping[6:] = 0


@correct
class QuadrupedInFinerSteps(Quadruped):
    timestep, decimation = 0.002, 10


@correct
class QuadrupedWithNoise(Quadruped):
    is_noisy = True


@correct
class QuadrupedOnTheSpot(Quadruped):
    def command(self):
        return np.zeros(3)


@correct
class QuadrupedSteered(Quadruped):
    def command(self):
        return np.array([0.6, 0.2, 0.8]) * np.sin(self.data.time * np.array([1.0, 2.0, 3.0]))


@correct
class Go1FromTheState(Go1):
    reads_sensors = False


@correct
class Go1FromCallback(FromCallback, Go1):
    pass


@correct
class Go1WithServos(Go1):
    model_file = "servos.xml"


@correct
class Go1InFinerSteps(Go1):
    timestep, decimation = 0.002, 10


@correct
class Go1WithNoise(Go1):
    is_noisy = True


@correct
class Go1OnTheSpot(Go1):
    def command(self):
        return np.zeros(3)


@correct
class Go1SteeredByKeys(Go1):
    def command(self):
        return np.array([[0, 0, 0], [0.8, 0, 0], [0.8, 0, -0.5]])[self.calls // 8 % 3]


# Observations.


@mistake(ORDER, r"_fl|_fr|left")
class LegsSwappedInObs(Quadruped):
    def read_angles(self):
        return super().read_angles()[OTHER_SIDE]

    def read_rates(self):
        return super().read_rates()[OTHER_SIDE]


@mistake(ORDER, r"angular|gyro|ang_vel", r"linear|lin_vel")
class VelocitiesSwapped(Quadruped):
    terms = ("lin_vel", "ang_vel", *Quadruped.terms[2:])


@mistake(r"degree", r"angular|gyro|ang_vel")
class GyroInDegrees(Go1):
    def ang_vel(self):
        return np.degrees(super().ang_vel())


@mistake(r"scale|times", VELOCITY, r"0\.05|0\.049|\b20\b")
class RatesNotScaled(Quadruped):
    scales = Quadruped.scales | {"joint_vel": 1.0}


@mistake(r"default|offset", r"0\.8|1\.6")
class PoseNotSubtracted(Quadruped):
    def joint_pos(self):
        return self.read_angles()


@mistake(r"sign|negat|opposite|flipped", r"gravity")
class GravityPointsUp(Go1):
    def gravity(self):
        return -super().gravity()


@mistake(r"quaternion", r"x,? ?y,? ?z,? ?w|order")
class QuaternionWithWLast(Quadruped):
    def read_quat(self):
        return super().read_quat()[[1, 2, 3, 0]]


@mistake(r"euler|roll.*pitch", r"gravity")
class EulerAnglesForGravity(Quadruped):
    def gravity(self):
        w, x, y, z = self.read_quat()
        roll = np.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
        yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        return np.array([roll, np.arcsin(2 * (w * y - z * x)), yaw])


@mistake(r"world", r"linear|lin_vel|velocity")
class VelocityInTheWorld(Quadruped):
    def lin_vel(self):
        return self.data.qvel[:3].copy()


@mistake(r"history", r"newest|oldest|revers|opposite order")
class HistoryNewestFirst(Go1):
    def stack(self):
        frames = list(reversed(self.frames))
        return np.concatenate([frame[name] for name in self.terms for frame in frames])


@mistake(r"history", r"\b(by|each|whole|per) (term|frame|step|observation)|interleav")
class HistoryFrameByFrame(Go1):
    def stack(self):
        return np.concatenate([frame[name] for frame in self.frames for name in self.terms])


@mistake(r"filter|smooth", VELOCITY)
class RatesFiltered(Quadruped):
    rates = 0.0

    def joint_vel(self):
        self.rates = 0.7 * self.rates + 0.3 * self.read_rates()
        return self.rates


# Actions.


@mistake(ORDER, r"action", r"F[LR]_|left")
class ActionsInTheModelsOrder(Go1):
    def targets(self, action):
        return super().targets(action[OTHER_SIDE])


@mistake(r"scale|times", r"action", r"0\.25", r"0\.5")
class ActionScaleDoubled(Quadruped):
    action_scale = 0.5


@mistake(r"default|offset", r"thigh|calf", r"0\.9|1\.8", r"0\.8|1\.5")
class StaleDefaultPose(Go1):
    default_pose = np.tile([0.1, 0.8, -1.5, -0.1, 0.8, -1.5], 2)


@mistake(r"relative|(current|present|measured) (joint )?(pos|angle)")
class RelativeTargets(Quadruped):
    def targets(self, action):
        return self.read_angles() + self.action_scale * action


@mistake(r"clip", r"action|target")
class ActionsClipped(Quadruped):
    def targets(self, action):
        return super().targets(np.clip(action, -1, 1))


@mistake(r"filter|smooth", r"action|target")
class TargetsSmoothed(Go1):
    def targets(self, action):
        return 0.6 * self.target + 0.4 * super().targets(action)


@mistake(r"delay|late|\blag", r"action|target")
class TargetsOneCallLate(Go1):
    def decide(self):
        before = self.action
        super().decide()
        self.target = self.targets(before)


@mistake(r"kp|stiffness|gain", r"\b(20|19\.9)", r"15\.9|35\.[78]")
class OneStiffnessForAll(Go1):
    kp = 20.0


# The rate, the model and the policy.


@mistake(r"\b50 Hz|\b20 ms|0\.02 s", r"\b125 Hz|\b8 ms|0\.008 s")
class DecimationKeptInFinerSteps(Quadruped):
    timestep = 0.002


@mistake(r"mass|weigh|kg", r"torso")
class HeavyPayload(Quadruped):
    def edit_model(self, model):
        model.body("torso").mass += 4


@mistake(r"armature", r"0\.03\b")
class AnotherArmature(Go1):
    def edit_model(self, model):
        model.dof_armature[6:] = 0.03


@mistake(r"normali[sz]")
class NormaliserLost(Quadruped):
    policy_file = "without_normaliser.onnx"


@mistake(
    r"(another|different|not the \w+|not training's) (policy|checkpoint|network)|(policy|network) (is not|differs)"
)
class EarlierCheckpoint(Quadruped):
    policy_file = "earlier.onnx"
