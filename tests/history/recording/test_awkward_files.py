"""Names that libraries trip over, input past the limits, and recordings that are replaced."""

import contextlib
import json
import logging
import os
import pathlib
import shutil
import warnings
import zipfile

import mujoco
import numpy as np
import pytest
import zarr

import batchstudio as bs
from batchstudio import cli
from batchstudio.history.recording.writer import Writer
from tests.support import logged

# The second is "café" in Latin-1.
NAMES = ["a\\b", os.fsdecode(b"caf\xe9"), "a.__lock"]
MESH = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
LATIN = """<?xml version="1.0" encoding="ISO-8859-1"?>
<mujoco model="bär"><asset><mesh name="fuß" file="foot.obj"/></asset><worldbody>
<geom name="süd" type="plane" size="0 0 1"/><camera name="nähe" pos="0 0 4"/>
<body name="körper"><joint name="jä" type="slide"/><joint name="jö" type="slide" axis="1 0 0"/>
<geom name="füße" type="mesh" mesh="fuß"/></body></worldbody>
<actuator><motor name="mü" joint="jä"/></actuator><keyframe><key name="höhe"/></keyframe></mujoco>"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def ball(value, model=logged.MODEL, **channels):
    return bs.from_arrays(model, qpos=np.full((70, 2, 1), value), **channels)


def latin_model(folder, text=LATIN):
    folder.mkdir(exist_ok=True)
    (folder / "foot.obj").write_text(MESH)
    (folder / "model.xml").write_bytes(text.encode("latin-1"))
    return folder / "model.xml"


@pytest.mark.parametrize("suffix", ["", ".zip"])
@pytest.mark.parametrize("name", NAMES)
def test_any_name_serves_for_a_folder_a_recording_and_a_channel(tmp_path, name, suffix):
    path = tmp_path / name / (name + suffix)
    ball(1.0, **{name: np.full((70, 2), 7)}).save(path)
    assert (os.listdir(tmp_path), os.listdir(path.parent)) == ([name], [path.name])
    assert bs.open(path).frame(1, 69).data.qpos[0] == 1
    assert (bs.open(path).read(name) == 7).all()
    assert cli.main(["info", str(path)]) == 0


def test_with_no_cache_to_link_from_such_a_name_is_the_cause(tmp_path, monkeypatch):
    ball(1.0).save(tmp_path / "a")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / NAMES[0] / "zarr.json"))
    with pytest.raises(bs.Error, match="Rename it, in UTF-8 and with no backslash"):
        bs.open((tmp_path / "a").rename(tmp_path / NAMES[0]))


@pytest.mark.parametrize(
    ("root", "separator", "message"),
    [("é".encode(), "/", ""), (b"\xe9\xe9", "/", "not UTF-8"), (b"ab", "\\", "have backslashes")],
)
def test_zip_files_of_other_tools(tmp_path, root, separator, message):
    ball(1.0).save(tmp_path / "a")
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for file in filter(pathlib.Path.is_file, (tmp_path / "a").rglob("*")):
            archive.write(
                file, separator.join(["@@@@@@@@", *file.relative_to(tmp_path / "a").parts])
            )
    # As `zip` does, this leaves the name's bytes with no mark of their encoding.
    path.write_bytes(path.read_bytes().replace(b"@" * 8, root * 4))
    with pytest.raises(bs.Error, match=message) if message else contextlib.nullcontext():
        assert (bs.open(path).read("qpos") == 1).all()


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_run_is_kept_and_published_under_any_name(tmp_path, monkeypatch, name):
    monkeypatch.setattr("os.environ", dict(os.environ))
    run = logged.log(tmp_path / name, logged.rows(20), log_every=20)
    assert run.clips[0].history.frame(0).data.qpos[0] == 19 / 1024
    board = run.path / "board"
    assert cli.main(["publish", str(run.path), f"--tensorboard={board}", "--no-videos"]) == 0
    assert any(board.glob("events.*"))


def test_a_model_in_latin_1_keeps_its_names_apart_in_each_form(tmp_path):
    xml = latin_model(tmp_path / NAMES[1])
    model, saved = mujoco.MjModel.from_xml_path(bytes(xml)), tmp_path / "a"
    mujoco.mj_saveModel(model, bytes(xml.with_suffix(".mjb")))
    qpos = np.tile([-0.6, 3.0], (3, 1))
    bs.from_arrays(xml, qpos=qpos).save(saved)
    zarr.open_array(saved / "model/mjb")[8:16] = 99
    rollouts = [bs.from_arrays(each, qpos=qpos) for each in (xml, xml.with_suffix(".mjb"), model)]
    for history in (*rollouts, bs.open(saved)):
        assert history.rank("qpos", component=r"j\xf6")[0].value == 3
        assert history.read(r"contact(k\xf6rper, s\xfcd)").min() > 0
        assert r"b\xe4r" in history._repr_html_()
        assert any(r"f\xfc\xdfe" in each.text for each in history.explain())


@pytest.mark.parametrize(
    ("folder", "text", "message"),
    [
        ("a", LATIN.replace('joint="jä"', 'joint="ké"'), r"unknown transmission target 'k\\xe9'"),
        (NAMES[1], "<mujoco>", r"caf\\udce9/model.xml: XML"),
        (NAMES[0], LATIN, "backslash"),
    ],
    ids=["name", "folder", "backslash"],
)
def test_a_model_that_does_not_load_says_why(tmp_path, folder, text, message):
    with pytest.raises(bs.Error, match=message):
        ball(0.0, latin_model(tmp_path / folder, text))


def by_force(path, other):
    bs.open(other).save(path, force=True)


def by_moving(path, other):
    path.rename(path.with_name("old"))
    other.rename(path)


def by_copying_over(path, other):
    if path.is_dir():
        shutil.copytree(other, path, dirs_exist_ok=True)
    else:
        shutil.copyfile(other, path)


@pytest.mark.parametrize("replace", [by_force, by_moving, by_copying_over])
@pytest.mark.parametrize("suffix", [".zarr", ".zip"])
def test_a_replaced_recording_gives_nothing_of_the_new_one(tmp_path, suffix, replace):
    path, other = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    ball(1.0).save(path)
    ball(2.0).save(other)
    history = bs.open(path)
    first = history.frame(0, 0)
    replace(path, other)
    reads = lambda: history.read("qpos"), lambda: history.frame(0, 69), lambda: first.model
    for read in (*reads, history.store.check):
        with pytest.raises(bs.Error, match="was replaced, moved or deleted while it was open"):
            read()
    assert (bs.open(path).read("qpos") == 2).all()


def test_a_growing_recording_is_followed_and_its_writer_spares_a_replacement(tmp_path, monkeypatch):
    monkeypatch.setattr("batchstudio.history.recording.reader._POLL_SECONDS", 0)
    path = tmp_path / "a"
    with Writer(ball(1.0).store, path, range(70), np.arange(2), force=False) as writer:
        writer.append(writer.request(range(10)))
        writer.publish()
        followed = bs.open(path)
        writer.append(writer.request(range(10, 20)))
        assert followed.read("qpos").tolist() == [[[1], [1]]] * 20
        ball(2.0).save(path, force=True)
        with pytest.raises(bs.Error, match="while it was being recorded"):
            writer.append(writer.request(range(20, 30)))
    assert followed.steps == range(20)
    assert bs.open(path).read("qpos").tolist() == [[[2], [2]]] * 70


def test_a_replaced_run_gives_no_points_of_the_new_one(tmp_path):
    run = logged.log(tmp_path / "a", logged.rows(10), log_every=10)
    assert run.curve("reward")[0].tolist() == [9]
    shutil.rmtree(run.path)
    logged.log(run.path, logged.rows(30), log_every=10)
    with pytest.raises(bs.Error, match="was replaced while it was open"):
        run.curve("reward")


def test_a_model_in_latin_1_is_shown_and_drawn(tmp_path, show):
    history = bs.from_arrays(latin_model(tmp_path / "a"), qpos=np.zeros((3, 2)))
    window = show(history)
    window.until(lambda: window.controls)
    window.open_panel("cameras")
    assert not window.controls.launcher_list.problem
    drawn = bs.overlays.draw(history.frame(0), bs.overlays.names(), trail_bodies=r"k\xf6rper")
    assert drawn.shapes
    assert np.ptp(bs.render(history, steps=0, camera=r"n\xe4he", size=(32, 24))[0]) > 0


def test_a_path_may_go_up_and_a_locked_folder_is_named(tmp_path, monkeypatch, capsys):
    ball(0.5).save(tmp_path / "run.zarr")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert cli.main(["info", "../run.zarr"]) == 0

    # Root may read any folder, so the refusal is simulated.
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("pathlib.Path.open", refuse)
    assert cli.main(["info", "../run.zarr"]) == 2
    assert "Permission denied" in capsys.readouterr().err


# These set the window's title, clear the screen in two ways, and write over the line.
ESCAPES = "\x1b]0;t\x07\x1b[2J\x9b2J\r\u202e"


def test_no_command_sends_the_escapes_in_a_name_to_the_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    spec = mujoco.MjSpec.from_string(logged.XML)
    spec.modelname = spec.joints[0].name = ESCAPES
    table = logged.rows(60)
    table[f"metrics/reward/{ESCAPES}"] = table["reward"].copy()
    table[f"termination/{ESCAPES}"] = table["done"] = table["truncated"]
    table["truncated"] = np.zeros_like(table["done"])
    table["qpos"][50:, 3] = np.nan
    run, clip = f"run{ESCAPES}", f"clip{ESCAPES}"
    with bs.Probe(spec.compile(), history=2.0, dt=logged.DT, log=run, log_every=20) as probe:
        probe.tag(**{ESCAPES: ESCAPES})
        logged.record(probe, table)
        probe.history().save(clip)
    table[f"metrics/reward/{ESCAPES}"] += 1
    bs.from_arrays(spec, dt=logged.DT, **table).save("other")
    commands = [[name, path] for name in ("info", "explain") for path in (run, clip)]
    for words in (*commands, ["compare", clip, "other"], ["info", ESCAPES]):
        assert cli.main(words) == 2 * (words[1] == ESCAPES)
        shown = "".join(capsys.readouterr())
        assert r"\x1b]0;t\x07\x1b[2J\x9b2J" in shown, words
        assert shown.replace("\n", "").isprintable()
    assert r"\x1b[2J" in warnings.formatwarning(ESCAPES, UserWarning, "", 0)
    assert cli.main(["info", clip, "--json"]) == 0
    assert f"termination/{ESCAPES}" in json.loads(capsys.readouterr().out)["channels"]


def test_the_log_spells_out_escapes_and_keeps_other_letters(caplog):
    logging.getLogger("batchstudio").warning("足 %s", ESCAPES, exc_info=ValueError(ESCAPES))
    assert caplog.text.count(r"\x1b[2J") == 2 and "\x1b[2J" not in caplog.text
    assert "足" in caplog.text


def test_the_channels_and_the_tags_have_limits():
    def terms(count):
        return dict.fromkeys(map(str, range(count)), np.zeros(2))

    qpos = np.zeros((2, 1))
    assert len(bs.from_arrays(logged.MODEL, qpos=qpos, terms=terms(4095)).channels) > 4096
    with pytest.raises(bs.Error, match="more than 4,096 channels"):
        bs.from_arrays(logged.MODEL, qpos=qpos, terms=terms(4096))
    with bs.Probe(logged.MODEL, history=0.1, dt=0.02) as probe:
        for give in (probe.record, probe.init):
            with pytest.raises(bs.Error, match="more than 4,096 channels"):
                give({"qpos": qpos, "terms": terms(100_000)})
        with pytest.raises(bs.Error, match="over 1,024 letters"):
            probe.record({"qpos": qpos}, **{"x" * 1025: qpos})
        probe.tag(kept=1)
        for tags in (terms(1024), dict.fromkeys("abcde", "x" * 1_000_000)):
            with pytest.raises(bs.Error, match="1,024 tags, of 4 MiB in all"):
                probe.tag(**tags)
        assert probe.recorder.tagger.at(0)[0].keys() == {"kept", "task", "wall_time"}


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("zarr.json", 65 << 20, "the limit is 64"),
        ("channels/qpos/zarr.json", 1 << 20, "far too large"),
        ("channels/qpos/c/0/0/0", 1 << 30, "the limit is 257"),
        ("video.mp4", 1 << 30, ""),
    ],
)
def test_a_zip_is_refused_by_the_sizes_that_it_declares(tmp_path, name, size, message):
    ball(1.0).save(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("video.mp4", "")
        archive.getinfo(name).file_size = size
    with pytest.raises(bs.Error, match=message) if message else contextlib.nullcontext():
        assert (bs.open(tmp_path / "a.zip").read("qpos") == 1).all()


def test_a_header_with_too_many_arrays_is_refused(tmp_path):
    ball(1.0).save(tmp_path / "a")
    header = json.loads((tmp_path / "a/zarr.json").read_text())
    header["attributes"]["batchstudio"]["arrays"]["channels"] |= dict.fromkeys(range(10**5), "qpos")
    (tmp_path / "a/zarr.json").write_text(json.dumps(header))
    with pytest.raises(bs.Error, match="the limit is 16,384"):
        bs.open(tmp_path / "a")


@pytest.mark.parametrize(("name", "header"), [("a", "a/zarr.json"), ("a.zip", "a.zip")])
def test_a_recording_is_synced_before_its_name_is(tmp_path, monkeypatch, name, header):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    ball(1.0).save(tmp_path / name)
    assert (tmp_path / header).stat().st_ino in synced[-3:-1]
    assert synced[-1] == tmp_path.stat().st_ino
