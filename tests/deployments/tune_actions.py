"""More cases of the half `tune`: the actions, the control rate, the model and the policy."""

import collections

import numpy as np
import onnx
from onnx import numpy_helper

from tests.deployments.cases import Cases
from tests.deployments.patterns import (
    ACTION,
    DELAY,
    OFFSET,
    ORDER,
    PD_LAW,
    SCALE,
    SIGN,
)
from tests.deployments.script import FromCallback, Go1, Quadruped
from tests.deployments.tune import Go1WithServos

CASES = Cases("tune")
correct, mistake = CASES.correct, CASES.mistake

# Correct scripts.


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
class Go1WithSafetyLimits(Go1):
    """Clips at 100, as legged_gym does, and keeps the torques within training's limits."""

    def infer(self, obs):
        return np.clip(super().infer(np.clip(obs, -100, 100)), -100, 100)

    def torques(self):
        limits = np.tile([23.7, 23.7, 35.55], 4)
        return np.clip(super().torques(), -limits, limits)


@correct
class QuadrupedWithinTrainingsRange(Quadruped):
    """Its torso and its feet are not the nominal ones, but training drew such values."""

    def edit_model(self, model):
        model.body("torso").mass *= 1.05
        for leg in ("fl", "fr", "hl", "hr"):
            model.geom(f"foot_{leg}").friction[0] = 0.8


@correct
class Go1BackwardsAtOneKilohertz(FromCallback, Go1WithServos):
    """Ramps its command up to a backward turn."""

    timestep, decimation = 0.001, 20

    def command(self):
        return min(self.data.time, 1.0) * np.array([-0.6, 0.0, -0.3])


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
