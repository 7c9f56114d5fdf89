"""Whether a policy has learnt something, from actions whose origin is known."""

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.measures import policy

MODEL = mujoco.MjModel.from_xml_string(
    '<mujoco><worldbody><body><joint/><geom size="0.1"/></body></worldbody></mujoco>'
)
NOISE = np.random.default_rng(0).normal(size=(120, 6, 8))
WAVE = np.sin(0.3 * np.arange(120)[:, None, None] + NOISE[0])


def with_one_env(value):
    actions = NOISE.copy()
    actions[:, 0] = value
    return actions


@pytest.mark.parametrize(
    ("actions", "verdict"),
    [
        (NOISE, "untrained"),
        (0.05 * NOISE + 0.5, "untrained"),
        (np.repeat(NOISE, 4, axis=0), "untrained"),
        ((NOISE > 0).astype(np.int32), "untrained"),
        (with_one_env(np.nan), "untrained"),
        (with_one_env(1.2 ** np.arange(120)[:, None]), "untrained"),
        (WAVE, "learnt"),
        (WAVE + 0.6 * NOISE, "learnt"),
        (np.sign(WAVE), "learnt"),
        (np.linspace(-1, 1, 8) + 0.3 * NOISE, "learnt"),
        (0 * NOISE, None),
        (NOISE[:1], None),
    ],
)
def test_noise_is_told_from_skill(actions, verdict):
    history = bs.from_arrays(MODEL, qpos=np.zeros((*actions.shape[:2], 1)), action=actions)
    assert policy.has_learnt(history) == (verdict == "learnt")
    assert policy.is_untrained(history) == (verdict == "untrained")
