"""A batch over several devices, and over two hosts, against the same batch on one device."""

import socket

import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import Command
from tests.support.trainers import heavier

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
OPTIONS = {"num_envs": 8, "seed": 3, "episode_length": 30, "randomize": heavier}
WORDS = "--env=cartpole --num-envs=8 --seed=3 --episode-length=30 --randomize=tests.support.trainers:heavier"

SPREAD = """
import copy, re, sys, numpy as np, batchstudio as bs
from batchstudio.history.ring.ring_store import RingStore
from tests.steppers.test_sharding import OPTIONS
from tests.support.windowless import Windowless

count = int(sys.argv[1])
sim = bs.Simulation("cartpole", devices=count, **OPTIONS)
history, batch = sim.history, sim.batch
assert {len(block.devices()) for block in batch.store.blocks.values()} == {count}
assert not re.search("all-reduce|all-gather|all-to-all|collective-", batch.compiled.step.as_text())
sim.step(50)
history.save(sys.argv[2])

qpos = history.read("qpos")[..., 1]
assert [hit.env for hit in history.rank("qpos", component=1, k=5)] == np.argsort(qpos.min(axis=0))[:5].tolist()
np.testing.assert_allclose(history.percentiles("qpos", component=1), np.percentile(qpos, [5, 50, 95], axis=1).T, atol=1e-6)
run, used = RingStore.run, []
sizes = []
RingStore.run = lambda *a, **k: run(*a, **k).then(lambda got: (sizes.append(got.size), got)[1])
history.percentiles("xfrc_applied", steps=range(48))
assert sum(sizes) == 48 * 8
RingStore.run = lambda *a, **k: (used.append(k["device"]), run(*a, **k))[1]
assert history.frame(7, 20).data.qpos[1] == qpos[20, 7] and used == [count - 1]

sim.rewind(20)
batch.amend(np.array([6]), {"qvel": np.array([[0, 30.0]])})
hit = sim.run_until("ends early", 9)
assert hit.env == 6 and (np.delete(history.read("qpos")[..., 1] - qpos[: hit.step + 1], 6, 1) == 0).all()
if count > 2:
    sys.exit()
twin = bs.branch(sim, 5, 10)
twin.step(5)
np.testing.assert_allclose(twin.history.read("qpos")[:, 0, 1], qpos[10:16, 5], atol=1e-4)

opt = copy.copy(history.frame(0).model.opt)
opt.gravity[2] = -1
batch.prepare_options(opt)()
window = Windowless(sim)
window.controls.select(7)
window.until(lambda: window.report.step > 40)
window.pause_at(35)
np.testing.assert_array_equal(window.viewer.data.qpos, history.frame(7, 35).data.qpos)
window.close()
for options, message in [({"num_envs": 7}, "--num-envs 8"), ({"devices": 9}, "JAX has"), ({"backend": "warp"}, "one pool of contacts")]:
    try:
        bs.Simulation("cartpole", **{"devices": count} | options)
    except bs.Error as error:
        assert message in str(error), error
    else:
        raise AssertionError(message)
"""


@pytest.fixture(scope="module")
def alone():
    sim = bs.Simulation("cartpole", **OPTIONS)
    sim.step(50)
    return sim.history


def assert_same_run(history, alone):
    assert (history.env_ids, history.steps) == (alone.env_ids, alone.steps)
    for name in alone.channels.keys() - {"qacc_warmstart"}:
        np.testing.assert_allclose(
            history.read(name), alone.read(name), atol=TOLERANCE, err_msg=name
        )
    assert history.frame(6).model.body_mass[1] == alone.frame(6).model.body_mass[1]
    assert [hit[:2] for hit in history.rank("reward")] == [hit[:2] for hit in alone.rank("reward")]


@pytest.mark.parametrize("count", [2, 4])
def test_on_several_devices(tmp_path, alone, count):
    # Only the run on two devices asks for Warp.
    with Command(
        tmp_path,
        count,
        tmp_path / "run",
        program=("-c", SPREAD),
        warp=count == 2,
        JAX_PLATFORMS="cpu",
    ) as spread:
        assert spread.process.wait(400) == 0
    assert_same_run(bs.open(tmp_path / "run"), alone)


def test_on_two_hosts(tmp_path, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = f"--distributed=127.0.0.1:{free.getsockname()[1]}"
    words = (
        "record",
        *WORDS.split(),
        "--steps=50",
        "--out",
        tmp_path / "run",
        meeting,
        "--num-hosts=2",
    )
    for host in "01":
        (tmp_path / host).mkdir()
    with (
        Command(tmp_path / "0", *words, "--host-index=0", JAX_PLATFORMS="cpu") as first,
        Command(tmp_path / "1", *words, "--host-index=1", JAX_PLATFORMS="cpu") as second,
    ):
        assert (second.process.wait(300), first.process.wait(300)) == (0, 0)
    paths = sorted((tmp_path / "run").iterdir())
    assert [bs.open(path).env_ids for path in paths] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert_same_run(bs.open(tmp_path / "run"), alone)
    assert_same_run(bs.open(paths[::-1]), alone)
    with pytest.raises(bs.Error, match="overlap"):
        bs.open([paths[0], paths[0]])
