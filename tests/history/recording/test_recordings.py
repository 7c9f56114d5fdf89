"""Recordings, read back through us and through zarr-python."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import hypothesis
import hypothesis.strategies as st
import mujoco
import numpy as np
import pytest
import zarr

import batchstudio as bs
from batchstudio import cli
from batchstudio.history.recording import files, writer
from batchstudio.steppers import recording
from tests.support import compiles
from tests.support.running import ROOT, Command, until
from tests.support.tasks import SLIDER, TEST_DATA

FIXTURE = ROOT / "tests" / "history" / "recording" / "format1.zip"
COUNTER = "--env tests.support.tasks:Counter --num-envs 3".split()  # noqa: SIM905


def slider(steps=200, envs=2, **channels):
    qpos = np.arange(steps * envs, dtype="f").reshape(steps, envs, 1)
    return bs.from_arrays(mujoco.MjSpec.from_string(SLIDER), qpos=qpos, **channels)


def edit_header(path, **changes):
    group = json.loads((path / "zarr.json").read_text())
    group["attributes"]["batchstudio"] |= changes
    (path / "zarr.json").write_text(json.dumps(group))


def weigh(model, rng):
    import jax

    masses = model.body_mass * jax.vmap(lambda key: 1 + jax.random.uniform(key))(rng)[:, None]
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


def test_every_channel_and_each_envs_model_come_back_bit_for_bit(tmp_path):
    sim = bs.Simulation("cartpole", num_envs=6, history=2, randomize=weigh, seed=4)
    sim.step(130)
    sim.batch.set_overrides(4, xfrc_applied=np.full((3, 6), np.nan))
    sim.step(9)
    live, envs, steps = sim.history, [1, 4, 5], range(50, 140)
    live.save(tmp_path / "a b é.zarr", envs, steps)
    with compiles.counted() as compiled:
        ours, theirs = bs.open(tmp_path / "a b é.zarr"), zarr.open_group(tmp_path / "a b é.zarr")
        assert (ours.steps, ours.env_ids, ours.dt) == (steps, envs, 0.02)
        assert ours.channels == live.channels
        frame = ours.frame(5, 77)
        assert (frame.model.body_mass == live.frame(5).model.body_mass).all()
        assert (frame.data.xpos == live.frame(5, 77).data.xpos).all()
    assert compiled == []
    assert np.isnan(ours.read("qpos", 4, 139)).all()
    for name in live.channels:
        expected, stored = live.read(name, envs, steps), theirs[f"channels/{name}"]
        for read in (ours.read(name), stored[:]):
            assert (read.dtype, read.shape) == (expected.dtype, expected.shape)
            assert read.tobytes() == expected.tobytes()
        assert stored.metadata.dimension_names[:2] == ("step", "env")
    assert theirs["model/fields/body_mass"][2] == pytest.approx(frame.model.body_mass)
    header = theirs.attrs["batchstudio"]
    assert [header[key] for key in ("format", "first_step", "num_steps", "seed")] == [4, 50, 90, 4]
    assert ours.episodes() == live.snapshot(envs, steps).episodes()
    assert frame.contacts.source == "mjx"
    assert (
        ours.read("qpos", [5, 1], [99, 51]).tobytes()
        == live.read("qpos", [5, 1], [99, 51]).tobytes()
    )


def test_it_opens_moved_with_its_meshes_gone_and_an_mjb_that_does_not_load(tmp_path):
    shutil.copytree(TEST_DATA / "shadow_hand", tmp_path / "hand")
    model = (
        bs.from_arrays(
            path := tmp_path / "hand" / "scene_right.xml",
            qpos=[mujoco.MjModel.from_xml_path(str(path)).qpos0],
        )
        .frame(0)
        .model
    )
    model.opt.timestep, model.geom_friction[3, 0] = 0.0012345678, 0.123456789
    bs.from_arrays(model, qpos=[model.qpos0]).save(tmp_path / "a.zarr")
    shutil.rmtree(tmp_path / "hand")
    moved = (tmp_path / "a.zarr").rename(tmp_path / "b.zarr")
    from_mjb = bs.open(moved).frame(0).model
    zarr.open_array(moved / "model/mjb")[8:16] = 99
    bs.open(moved).save(tmp_path / "c.zarr")
    zarr.open_array(tmp_path / "c.zarr/model/mjb")[8:16] = 99
    for other in (
        from_mjb,
        bs.open(moved).frame(0).model,
        bs.open(tmp_path / "c.zarr").frame(0).model,
    ):
        assert other.opt == model.opt
        for name in ("mesh_vert", "geom_friction", "body_pos", "body_inertia"):
            assert getattr(other, name).tobytes() == getattr(model, name).tobytes()

    shutil.rmtree(moved / "model")
    assert bs.open(moved).read("qpos").shape == (1, 1, model.nq)
    with pytest.raises(bs.Error, match="--model"):
        bs.open(moved).frame(0).data  # noqa: B018
    assert bs.open(moved, model=model).frame(0).data.qpos == pytest.approx(model.qpos0)


@pytest.mark.parametrize("with_mjb", [True, False])
def test_a_format_1_recording_still_opens(tmp_path, with_mjb):
    """The fixture is never made again: 8 steps of envs 1 and 2 of a randomised `cartpole`."""
    shutil.unpack_archive(FIXTURE, tmp_path)
    if not with_mjb:
        zarr.open_array(tmp_path / "model/mjb")[8:16] = 99
    history, theirs = bs.open(tmp_path), zarr.open_group(tmp_path)
    assert (history.env_ids, history.steps, history.dt) == ([1, 2], range(3, 11), 0.02)
    assert history.read("time", 2).ravel() == pytest.approx(0.02 * np.arange(3, 11))
    for name in history.channels:
        assert history.read(name).tobytes() == theirs[f"channels/{name}"][:].tobytes()
    frame = history.frame(2)
    assert frame.data.body("cart").xpos[0] == frame.channels["qpos"][0] != 0
    assert frame.model.body("cart").mass == theirs["model/fields/body_mass"][1, 1] > 1


NAMES = [
    "m/r",
    "m/r/x",
    "../../up",
    "/abs",
    "a//b",
    "zarr.json",
    "m/zarr.json",
    "c/0",
    "Obs",
    "obs",
]


def test_any_name_stays_inside_the_folder_and_keeps_its_values(tmp_path):
    names = [*NAMES, "é %s\0", "x" * 400, ".", "__z"]
    slider(3, **{name: np.full((3, 2), i) for i, name in enumerate(names)}).save(
        tmp_path / "in" / "a"
    )
    assert [path.name for path in tmp_path.glob("*")] + os.listdir(tmp_path / "in") == ["in", "a"]
    ours, theirs = bs.open(tmp_path / "in" / "a"), zarr.open_group(tmp_path / "in" / "a")
    where = theirs.attrs["batchstudio"]["arrays"]["channels"]
    for index, name in enumerate(names):
        assert ours.read(name)[2, 1] == theirs["channels"][where[name]][2, 1] == index


@hypothesis.given(st.sets(st.text("aA/.%_é", min_size=1, max_size=5), max_size=8))
def test_no_two_names_share_a_path_or_lie_in_one_another(names):
    paths = [f"{path.lower()}/" for path in files.array_paths(names).values()]
    assert all(files.stays_inside(path[:-1]) for path in paths)
    assert sum(a.startswith(b) for a in paths for b in paths) == len(names)


@pytest.mark.parametrize("damage", [os.remove, lambda f: f.write_bytes(f.read_bytes()[:-1] + b"?")])
def test_a_lost_chunk_is_named_and_never_read_as_zeros(tmp_path, show, damage):
    slider().save(tmp_path / "a")
    damage(tmp_path / "a" / "channels/qvel/c/1/0/0")
    history = bs.open(tmp_path / "a")
    for read in (lambda: history.read("qvel"), lambda: history.frame(0, 70)):
        with pytest.raises(bs.Error, match="Steps 64 to 127 of qvel"):
            read()
    assert history.read("qpos")[70, 1] == 141
    assert cli.main(["info", str(tmp_path / "a")]) == 2 * (damage is os.remove)
    window = show(history)
    window.pause_at(100)
    assert "Steps 64 to 127" in window.report.problem
    window.pause_at(128)
    assert (window.report.problem, window.viewer.data.qpos[0]) == ("", 256)


def huge_chunks(path):
    file = path / "channels/qpos/zarr.json"
    array = json.loads(file.read_text())
    array["chunk_grid"]["configuration"]["chunk_shape"][0] = 10**11
    file.write_text(json.dumps(array))


@pytest.mark.parametrize(
    ("damage", "words", "message"),
    [
        (shutil.rmtree, "info a", "does not exist"),
        (lambda a: (a / "zarr.json").write_text("[]"), "replay a", "not a recording"),
        (lambda a: (a / "zarr.json").write_text('{"attr'), "info a", "cut short"),
        (lambda a: edit_header(a, format=5), "info a", "format 5"),
        (lambda a: edit_header(a, num_steps=10**12), "info a", "has the shape"),
        (lambda a: edit_header(a, num_envs=10**12), "info a", "num_envs"),
        (lambda a: edit_header(a, dt="soon"), "info a", "its dt"),
        (lambda a: edit_header(a, arrays={"channels": {"x": "../../b"}}), "info a", "outside"),
        (huge_chunks, "info a", "claims chunks of"),
        (lambda a: shutil.rmtree(a / "channels/done/c/2"), "info a", "Steps 128 to 191"),
        (lambda a: shutil.rmtree(a / "model"), "replay a", "--model"),
        (None, f"replay a --model {TEST_DATA / 'pendula.xml'}", "does not fit"),
        (None, "render a --out b.png --steps 150:201", "has steps 0 to 199"),
        (None, "render a --out b.png --steps 9:3", "--steps chooses no step"),
        (None, "render a --out b.png --envs 2", "has envs 0 to 1"),
        (None, "render a --out b.png --camera side", "Unknown camera 'side'"),
        (None, "render a --out b.jpg", "Choose from: .png"),
        (None, "render a --out b.png --size 99999x5", "8192"),
        (None, "render a --out a/zarr.json.png --mode deep", "Did you mean 'depth'"),
        (lambda a: (a / "b.json").touch(), "render a --out a/b.npy --mode instance", "--force"),
        (None, "record --steps 1 --out a", "--force"),
        (None, "record --steps 1 --out a/channels --force", "will not delete"),
        (None, "record --steps 1 --out b --envs 32", "0 to 31"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, capsys, damage, words, message):
    monkeypatch.chdir(tmp_path)
    slider().save("a")
    if damage:
        damage(tmp_path / "a")
    assert cli.main(words.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, len(err.splitlines())) == ("", 1)
    assert set(os.listdir()) <= {"a"}


def test_force_replaces_even_the_recording_that_is_being_read(tmp_path):
    slider().save(tmp_path / "a")
    bs.open(tmp_path / "a").save(tmp_path / "a", [1], range(70, 72), force=True)
    assert bs.open(tmp_path / "a").read("qpos").ravel().tolist() == [141, 143]
    assert os.listdir(tmp_path) == ["a"]


def test_record_and_info(tmp_path, capsys):
    words = [
        *COUNTER,
        "--episode-length=60",
        "--steps=150",
        "--envs=2,0",
        f"--out={tmp_path / 'a'}",
    ]
    assert cli.main(["record", *words]) == 0
    assert bs.open(tmp_path / "a").read("qpos", 2).ravel().tolist() == [0, *np.arange(150) % 60 + 1]
    capsys.readouterr()
    assert cli.main(["info", str(tmp_path / "a"), "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert [info[key] for key in ("env_ids", "first_step", "num_steps")] == [[0, 2], 0, 151]
    assert info["episodes"] == {
        "ended": 4,
        "truncated": 4,
        "mean_length": 60,
        "mean_reward": 120,
        "reasons": {"out of steps": 4},
        "success_rate": {},
        "success_rate_at_any_step": {},
    }
    assert cli.main(["info", str(tmp_path / "a")]) == 0
    assert "all healthy" in capsys.readouterr().out


def test_stepping_waits_for_a_slow_disk_and_says_so(tmp_path, counter, monkeypatch, capsys):
    append, ahead = writer.Writer.append, []

    def slow(self, block):
        time.sleep(0.12)
        ahead.append(counter.history.steps[-1] - self.count)
        append(self, block)

    monkeypatch.setattr(writer.Writer, "append", slow)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    recording.record_steps(
        counter.batch, tmp_path / "a", 60, np.arange(5), force=False, quiet=False
    )
    assert bs.open(tmp_path / "a").read("qpos", 4).ravel().tolist() == list(range(61))
    assert max(ahead) <= 3 * counter.batch.store.capacity
    assert "waited" in capsys.readouterr().err


def assert_counted_rows_are_right(path):
    history, stored = bs.open(path), zarr.open_group(path)
    assert (history.steps == history.read("qpos")[..., 0].T).all()
    assert (history.steps == history.snapshot().read("episode_step").T).all()
    assert (stored["channels/qpos"][: len(history.steps), 0, 0] == history.steps).all()
    return history


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_record_can_be_followed_and_stopped_at_any_moment(tmp_path, seed):
    path = tmp_path / "a"
    with Command(tmp_path, "record", *COUNTER, "--steps=10000000", "--out", path) as command:
        until(path.exists, "the recording")
        followed = bs.open(path)
        seen = followed.frame(0).step
        if seed % 2:
            until(lambda: followed.frame(0).channels["qpos"][0] > seen, "more rows")
        time.sleep(random.Random(seed).random() / 2)
        if seed >= 2:
            assert command.interrupt(signal.SIGINT if seed == 3 else signal.SIGTERM) == 130
            assert zarr.open_array(path / "channels/qpos").shape[0] == len(bs.open(path).steps)
    assert assert_counted_rows_are_right(path).steps[-1] >= seen


def test_a_full_disk_keeps_the_rows_before_it(tmp_path, counter, monkeypatch):
    append, limits = writer.Writer.append, resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling(self, block):
        # The system then refuses the writes, as it would on a full disk.
        if self.count > 20:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
        append(self, block)

    monkeypatch.setattr(writer.Writer, "append", filling)
    try:
        with pytest.raises(bs.Error, match=r"Cannot write.*rows are kept"):
            recording.record_steps(
                counter.batch, tmp_path / "a", 99, np.arange(5), force=False, quiet=True
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 20 < len(assert_counted_rows_are_right(tmp_path / "a").steps) < 30


def test_reading_a_recording_loads_no_jax(tmp_path):
    slider().save(tmp_path / "a")
    script = "import batchstudio as b, sys; b.open(sys.argv[1]).frame(0).data; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"]) == b"False\n"
