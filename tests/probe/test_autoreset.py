"""A divergence that C MuJoCo resets by itself, and a trainer's own resets, which are none."""

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import batchstudio as bs

MODEL = mujoco.MjModel.from_xml_string("""
<mujoco>
  <worldbody><body><joint name="j" axis="0 1 0"/><geom size=".1" pos=".3 0 0"/></body></worldbody>
  <actuator><motor joint="j"/></actuator>
</mujoco>""")
NO_CTRL = ("time", "qpos", "qvel")
PARTS = (*NO_CTRL, "ctrl")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    # MuJoCo writes its warnings to a file in the working folder.
    monkeypatch.chdir(tmp_path)


def simulate(meddle, envs=4, substeps=1, parts=PARTS):
    """Returns 60 rows. `meddle(step, substep, env, data)` is called before each physics step."""
    batch, rows = [mujoco.MjData(MODEL) for _ in range(envs)], []
    for step in range(60):
        for env, data in enumerate(batch):
            for substep in range(substeps):
                data.ctrl = 0.1
                meddle(step, substep, env, data)
                mujoco.mj_step(MODEL, data)
        read = {"warning": lambda data: data.warning.number}
        rows.append(
            {
                p: np.array([read[p](d) if p in read else getattr(d, p) for d in batch])
                for p in parts
            }
        )
    return rows


def kick(steps, envs, in_substep=0):
    def meddle(step, substep, env, data):
        if step in steps and env in envs and substep == in_substep:
            data.qvel = 1e12

    return meddle


def faults(source):
    return [(each.env, each.step) for each in source.explain() if each.kind == "not_finite"]


def record(rows, convert=np.asarray, restarts=()):
    with bs.Probe(MODEL, log="run") as probe:
        for step, row in enumerate(rows):
            if step in restarts:
                probe.recorder.restart([2])
            probe.record({name: convert(values) for name, values in row.items()})
    return bs.Run("run")


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_it_is_an_incident_and_a_finding(convert, caplog):
    run = record(simulate(kick([20, 45], [2])), convert)
    assert faults(run) == [(2, 20)]
    assert [clip.step for clip in run.clips if clip.why == "incident"] == [20, 45]
    assert "Env 2 turned unhealthy (it diverged, and C MuJoCo has reset it)" in caplog.text
    first = next(clip for clip in run.clips if clip.why == "incident")
    assert "C MuJoCo reset it" in bs.open(first.files.paths[0]).explain()[0].text


@pytest.mark.parametrize(
    ("envs", "in_substep", "parts"),
    [(1, 2, NO_CTRL), (3, 2, NO_CTRL), (1, 0, PARTS), (3, 0, ("qpos", "warning"))],
    ids=["mid-step", "all mid-step", "ctrl is cleared", "counters"],
)
def test_it_is_seen_where_no_other_env_goes_on(envs, in_substep, parts):
    substeps = 4 if in_substep else 1
    rows = simulate(kick([20], range(envs), in_substep), envs, substeps, parts)
    assert faults(record(rows)) == [(0, 20)]


def test_a_spring_that_is_too_stiff_is_seen_in_every_env():
    def spring(_step, _substep, _env, data):
        data.qfrc_applied = -1e6 * data.qpos

    env, step = faults(record(rows := simulate(spring, parts=NO_CTRL)))[0]
    assert rows[step]["time"][env] < rows[step - 1]["time"][env]


def test_a_rollout_shows_it_too():
    rows = simulate(kick([20], [2]))
    np.savez("rollout.npz", **{part: np.stack([row[part] for row in rows]) for part in PARTS})
    assert faults(bs.open("rollout.npz", model=MODEL)) == [(2, 20)]


def reset_if(is_due, noise=0.0, ctrl=0.1):
    def meddle(step, substep, env, data):
        if not substep and is_due(step, env, data):
            mujoco.mj_resetData(MODEL, data)
            data.qpos, data.ctrl = data.qpos + noise, ctrl

    return meddle


def early(step, env, _data):
    return (step, env) == (20, 2)


def at_the_limit(step, env, data):
    return data.time > 0.035 or (step, env) == (7, 2)


def all_at_once(step, env, _data):
    return step % 25 == 24 or (step, env) == (7, 2)


@pytest.mark.parametrize(
    ("meddle", "parts", "done_at"),
    [
        (reset_if(early, ctrl=0), PARTS, 19),
        (reset_if(early, ctrl=0), PARTS, 20),
        (reset_if(early), PARTS, None),
        (reset_if(early), NO_CTRL, None),
        (reset_if(early, ctrl=0), (*PARTS, "warning"), None),
        (reset_if(early), ("qpos", "qvel"), None),
        (reset_if(early, noise=0.05, ctrl=0), PARTS, None),
        (reset_if(at_the_limit, ctrl=0), PARTS, 6),
        (reset_if(all_at_once, ctrl=0), PARTS, 6),
    ],
)
@pytest.mark.parametrize("substeps", [1, 3])
def test_a_trainers_own_reset_is_none(meddle, parts, done_at, substeps):
    with bs.Probe(MODEL) as probe:
        for step, row in enumerate(simulate(meddle, 4, substeps, parts)):
            probe.record(row, done=(np.arange(4) == 2) & (step == done_at))
        assert not probe.history().read("health").any()


def test_a_restart_is_none():
    assert not faults(record(simulate(reset_if(early, ctrl=0)), restarts=[20]))
