"""Trainers that have only `batchstudio-probe` and another MuJoCo, watched from the full install."""

import contextlib
import json
import os
import subprocess

import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support import light_trainer
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

ENVS = np.arange(light_trainer.ENVS)
VALUES = np.random.default_rng(0).normal(size=(9, 7, 2)).astype(np.float32)
VALUES[5, 2, 0], VALUES[7, 4, 1] = np.nan, np.inf


def start(version, folder, *words, program="python"):
    """Starts a program of that environment, which must use its own copy of the package."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.Popen(
        [ROOT / ".venv" / f"probe-{version}" / "bin" / program, *words],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if program != "python" else None,
        text=True,
    )


def findings(version, folder, programs):
    with start(version, folder, light_trainer.__file__, programs, folder) as process:
        return json.loads(process.communicate()[0].splitlines()[-1])


@contextlib.contextmanager
def training(version, folder, program):
    with start(version, folder, light_trainer.__file__, program, folder) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            (folder / "stop").touch()
            process.communicate()
    assert process.returncode == 0


@pytest.fixture(scope="module", params=[("3.11", "with_torch"), ("3.3", "with_numpy")], ids=str)
def trainer(request, tmp_path_factory):
    version, program = request.param
    folder = tmp_path_factory.mktemp("light")
    with training(version, folder, program) as found:
        assert found["version"].startswith(f"{version}.")
        yield folder, found


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    np.save(folder / "values.npy", VALUES)
    programs = "arrival,changing,dispatched,queries,with_warp"
    return findings("3.11", folder, programs) | {"folder": folder}


@pytest.mark.parametrize("source", ["light", "whole.zarr"])
def test_the_full_install_shows_what_the_trainer_had(trainer, source):
    folder, found = trainer
    history = bs.open(source if source == "light" else folder / source)
    assert history.steps == range(40)
    for env, step in [(0, 0), (1, 19), (1, 20), (4, 39), (5, 39)]:
        frame = history.frame(env, step)
        np.testing.assert_allclose(
            frame.data.geom("gem").xpos, found["centres"][step][env], 0, 1e-9
        )
        assert frame.model.body("ball").mass == light_trainer.mass(env, step)
    assert [hit.env for hit in history.rank("reward", k=2)] == found["worst"] == [3, 5]
    assert (found["own_mass"], found["own_contacts"]) == (12, 1)
    assert f"made with {found['version']}" in history.frame(0).contacts.note
    assert f"made with {found['version']}" in bs.cross_check(history, 0, 5).verdict


def test_an_incident_opens_and_branches_in_the_full_install(trainer):
    folder, found = trainer
    (path,) = (folder / "incidents").iterdir()
    incident = bs.open(path)
    assert (incident.env_ids, incident.steps[-1]) == ([3], 39)
    assert [incident.frame(3, step).model.body_mass[1] for step in (19, 20)] == [4, 14]
    with pytest.warns(UserWarning, match=f"branch is computed with MuJoCo 4.2.*{found['version']}"):
        twin = bs.branch(incident, 3, 25)
    assert twin.history.frame(0).model.body_mass[1] == 14


def test_info_works_in_both_installs(trainer, capsys):
    folder, found = trainer
    assert cli.main(["info", "light", "--json"]) == 0
    full = json.loads(capsys.readouterr().out)
    with start("3.3", folder, "info", "light", "--json", program="batchstudio") as process:
        assert json.loads(process.stdout.read()) == full
    assert (full["mujoco_version"], full["health"]["unhealthy_envs"]) == (found["version"], 1)


def test_the_probe_loads_no_framework_and_says_what_needs_the_viewer(with_torch, tmp_path):
    for found in (with_torch["arrival"], findings("3.3", tmp_path, "arrival")["arrival"]):
        assert (found["loaded"], found["environment_kept"]) == ([], True)
        assert ["uv tool install" in text for text in found["errors"]] == [True, True]
    with start("3.3", tmp_path, "attach", program="batchstudio") as process:
        assert "The command attach needs the full batchstudio" in process.stdout.read()
    assert process.returncode == 2
    with start("3.3", tmp_path, "doctor", program="batchstudio") as process:
        report = process.stdout.read()
    assert "batchstudio-probe 0.2.0" in report and "mujoco 3.3.0, numpy 1.26" in report
    assert "gap" not in report


def test_a_step_that_is_not_due_never_waits_and_costs_one_operation_for_a_channel(with_torch):
    few, many = with_torch["dispatched"].values()
    waits = (
        "item",
        "_local_scalar_dense",
        "nonzero",
        "is_nonzero",
        "equal",
        "to",
        "_to_copy",
        "cpu",
    )
    for found in (few, many):
        used = {name.partition(".")[0] for name in found["quiet"]}
        assert used.isdisjoint(set(waits) - {"to"}) and "to.device" not in found["quiet"]
        assert found["ring_kept"] and found["largest_new"] < 0.02 and found["steps"] == 16
        # The log does see a wait, on the one step of sixteen that is due.
        assert any(
            name.startswith(("detach", "to."))
            for name in found["due"].keys() - found["quiet"].keys()
        )
    assert 0 < sum(many["quiet"].values()) - sum(few["quiet"].values()) <= 40


def test_a_ring_of_tensors_answers_as_numpy_does(with_torch):
    found, kept = with_torch["queries"], VALUES[3:].astype(float)
    assert found["text"] == found["function"] == (kept[..., 0] > 1.5).tolist()
    np.testing.assert_allclose(found["half"], kept, rtol=1 / 128)
    for name, reduce in [("min", np.min), ("max", np.max), ("mean", np.mean), ("sum", np.sum)]:
        for hits, values in zip(found[name], (kept[..., 0], np.hypot(*kept.T).T), strict=True):
            reduced, finite = reduce(values, axis=0), np.isfinite(values).all(axis=0)
            ordered = np.argsort(-reduced if name == "max" else reduced)
            expected = [*np.flatnonzero(~finite), *ordered[finite[ordered]]]
            assert [env for env, _, _ in hits] == expected
            np.testing.assert_allclose(
                [v for e, _, v in hits if finite[e]],
                reduced[expected][finite[expected]],
                1e-5,
                1e-6,
            )
    wanted = np.nanpercentile(kept[..., 0], [0, 30, 50, 100], axis=1).T
    np.testing.assert_allclose(found["percentiles"], wanted, 1e-5, 1e-6)


def test_warps_own_data_goes_through_pytorch(with_torch):
    found = with_torch["with_warp"]
    assert (found["ring"], found["contacts"]) == ("torch", 1)
    assert found["heights"] == pytest.approx([0.3, 0.2, 0.09])
    assert found["health"] == [[0, 0, 0], [0, 8, 0], [0, 0, 0]]


def test_the_ring_follows_tensors_that_change(with_torch):
    found = with_torch["changing"]
    assert (found["dt"], found["failures"]) == (0.1, [])
    assert found["m"] == [0, 0, 0, 0.75, 0.75, 0.75] and found["id"] == [2**60 + 1] * 6
    np.testing.assert_array_equal(found["reward"], [np.nan, np.nan, 1, np.nan, 1, np.nan])
