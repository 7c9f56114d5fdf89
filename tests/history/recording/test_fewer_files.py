"""Recordings in shards and in one zip file."""

import os
import shutil

import numpy as np
import pytest
import zarr

import batchstudio as bs
from batchstudio import cli
from batchstudio.history.recording import writer
from batchstudio.history.schema.row import Field
from tests.history.recording.test_recordings import COUNTER, slider


def test_a_long_recording_has_few_files_and_zarr_opens_it(tmp_path):
    source = slider(20_000, 4, reward=np.random.default_rng(0).random((20_000, 4)))
    source.save(tmp_path / "a")
    with_values = sum(all(shape) for shape in source.channels.values())
    assert 10 * len(list((tmp_path / "a").rglob("*"))) < with_values * 20_000 / 64
    ours, theirs = bs.open(tmp_path / "a"), zarr.open_group(tmp_path / "a")
    for name in ("qpos", "reward", "done"):
        np.testing.assert_array_equal(ours.read(name), source.read(name))
        np.testing.assert_array_equal(theirs[f"channels/{name}"][:], source.read(name))
    assert ours.frame(3, 19_999).data.qpos[0] == 79_999


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 0)])
def test_a_lost_shard_is_named_and_never_read_as_zeros(tmp_path, capsys, damage):
    slider(5000).save(tmp_path / "a")
    damage(tmp_path / "a/channels/qvel/c.1.0.0")
    with pytest.raises(bs.Error, match="Steps 2048 to 2111 of qvel"):
        bs.open(tmp_path / "a").read("qvel")
    assert cli.main(["info", str(tmp_path / "a")]) == 2
    assert "Steps 2048 to 4095 of qvel" in capsys.readouterr().err


def test_an_hour_of_4096_quadrupeds_takes_under_a_tenth_of_the_files(quadruped):
    store, steps, envs = quadruped.history.store, 180_000, 4096
    fields: list[Field] = [*store.layout.fields.values(), *store.resume.fields.values()]
    block = writer.block_steps(envs, store.layout.row_bytes + store.resume.row_bytes)
    cuts = [
        cut for field in fields if (cut := writer.chunking_of(field, steps, envs, block)).num_chunks
    ]
    files = sum(np.ceil(steps / cut.shard[0]) * np.ceil(envs / cut.shard[1]) for cut in cuts)
    assert 10 * files < sum(cut.num_chunks for cut in cuts)


@pytest.mark.parametrize("steps", [200, 5000])
def test_a_recording_is_saved_as_one_zip_file_and_opened_as_it_is(tmp_path, steps):
    source = slider(steps)
    source.save(tmp_path / "a.zarr.ZIP")
    source.save(tmp_path / "b.zarr")
    assert sorted(os.listdir(tmp_path)) == ["a.zarr.ZIP", "b.zarr"]
    # This is how a user would pack one: compressed, and with its folder.
    by_hand = shutil.make_archive(tmp_path / "b", "zip", tmp_path, "b.zarr")
    for path in (tmp_path / "a.zarr.ZIP", by_hand):
        np.testing.assert_array_equal(bs.open(path).read("qpos"), source.read("qpos"))
        assert bs.open(path).frame(1, 70).data.qpos[0] == 141
        assert cli.main(["info", str(path)]) == 0
    theirs = zarr.open_group(zarr.storage.ZipStore(tmp_path / "a.zarr.ZIP"), mode="r")
    np.testing.assert_array_equal(theirs["channels/qpos"][:], source.read("qpos"))
    with pytest.raises(bs.Error, match="--force"):
        source.save(by_hand)
    os.truncate(by_hand, 1000)
    with pytest.raises(bs.Error, match="nor a whole zip file"):
        bs.open(by_hand)


def test_record_writes_a_zip_file(tmp_path):
    assert cli.main(["record", *COUNTER, "--steps=70", f"--out={tmp_path / 'a.zip'}"]) == 0
    assert bs.open(tmp_path / "a.zip").read("qpos", 2).ravel().tolist() == list(range(71))
    assert os.listdir(tmp_path) == ["a.zip"]
