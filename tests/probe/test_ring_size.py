"""How much of a mock card a probe takes, and which channels count as images."""

import re
import types

import jax
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.ring import jax_devices
from batchstudio.history.ring.library import Library
from tests.support.trainers import MODEL, pole

ENVS, CARD = 64, 40 << 20
ROW = {"qpos": np.zeros((ENVS, 1), np.float32), "obs": np.zeros((ENVS, 100), np.float32)}


@pytest.fixture
def card(monkeypatch):
    """A card on which JAX may take three quarters, and nothing is in use."""
    stats = {"bytes_limit": CARD * 3 // 4, "bytes_in_use": 0}
    device = types.SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setattr(jax_devices, "_ask_driver", lambda *_: [str(CARD >> 20)])
    for name in ("free_bytes", "total_bytes"):
        own = getattr(jax_devices, name)
        monkeypatch.setattr(jax_devices, name, lambda _, own=own: own(device))
        monkeypatch.setattr(Library, name, lambda _: CARD)


def size(arrays):
    return sum(each.nbytes for each in jax.tree.leaves(arrays))


@pytest.mark.parametrize("form", ["record", "blocks", "tape"])
def test_the_default_ring_is_shortened_to_a_tenth_of_the_card(form, card, capsys):
    with bs.Probe(MODEL, "tenth", dt=0.02) as probe:
        if form == "tape":
            # A trainer has two tapes at a reset.
            tapes = [probe.init(ROW), probe.init(ROW)]
            held, history = size(tapes), probe.history(tapes[0])
        else:
            slots = probe.recorder.begin_blocks(0, lambda _: ROW) if form == "blocks" else 0
            for _ in range(0 if slots else 3):
                probe.record(ROW)
            history = probe.history()
            held = size(history.store.blocks) + 2 * slots * size(ROW)
    assert CARD / 20 < held <= CARD / 10
    assert "obs" in history.channels
    (line,) = re.findall("batchstudio: the ring.*", capsys.readouterr().err)
    assert f"keeps {(history.store.capacity - 1) * 0.02:.3g} s" in line
    assert f"{size(history.store.blocks) / 2**20:.1f} MiB" in line and "shorter than 5 s" in line


def test_a_history_that_is_asked_for_is_kept_or_refused(card, capsys):
    with bs.Probe(MODEL, "asked", 10.0, 0.02) as probe:
        probe.record(ROW)
        assert probe.history().store.capacity == 501
    assert "shorter" not in capsys.readouterr().err
    with bs.Probe(MODEL, "asked", 100.0, 0.02) as probe, pytest.raises(bs.Error, match="It fits"):
        probe.record(ROW)


def test_the_default_is_never_refused(card):
    with bs.Probe(MODEL, "huge", dt=1e-9) as probe:
        for _ in range(3):
            probe.record(ROW, wide=np.zeros((ENVS, 20_000), np.float32))
        assert probe.history().steps == range(1, 3)


IMAGES = {
    "obs/rgb": np.zeros((2, 3, 32, 32), np.float32),
    "obs/depth": np.zeros((2, 24, 32), np.float32),
    "obs/pixels/view_0": np.zeros((2, 300), np.float32),
    "obs/flat": np.zeros((2, 3072), np.uint8),
    "camera": np.zeros((2, 16, 16, 3), np.uint8),
}
OTHERS = {
    "obs/policy": np.zeros((2, 5000), np.float32),
    "obs/history": np.zeros((2, 20, 48), np.float32),
    "obs/heights": np.zeros((2, 17, 11), np.float32),
    "inertia": np.zeros((2, 18, 18), np.float32),
    "xmat": np.zeros((2, 30, 3, 3), np.float32),
}


@pytest.mark.parametrize("images", [False, True])
def test_images_are_left_out_unless_asked_for(images, capsys, caplog):
    with bs.Probe(MODEL, "images", images=images) as probe:
        for _ in range(2):
            probe.record({"qpos": np.zeros((2, 1))}, **IMAGES, **OTHERS)
        recorded = probe.history().channels.keys() & {*IMAGES, *OTHERS}
    assert recorded == ({*IMAGES, *OTHERS} if images else set(OTHERS))
    (line,) = re.findall("batchstudio: the ring.*", capsys.readouterr().err)
    assert (", ".join(sorted(IMAGES)) in line) != images
    assert not caplog.messages


def test_wrap_leaves_out_pixels_and_does_not_claim_to_have_checked_them():
    from mujoco_playground import wrapper

    class Seeing(type(pole())):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(obs={"state": state.obs, "pixels/view_0": np.zeros((64, 64, 3))})

    task = Seeing()
    with bs.Probe(task.mj_model, "pixels") as probe:
        env = probe.wrap(wrapper.wrap_for_brax_training)(task)
        state = jax.eval_shape(env.reset, np.zeros((8, 2), np.uint32))
        assert [name for name in probe.recorder.plan.layout.fields if "obs" in name] == [
            "obs/state"
        ]
        assert state.info["batchstudio_tape"].blocks["float32"].shape[-1] < 64
        assert not probe.recorder.make_origin(1).signals.sees_obs
