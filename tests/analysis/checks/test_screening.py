"""Every env of a large batch is screened where it is, and the suspects are examined closely."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio.analysis.checks import screening
from batchstudio.history.region import Region
from tests.support import logged
from tests.support.running import until

STEPS, ENVS = 40, 2048
# Each of these differs from the batch in one way only.
SHAKES, SPIKES, FROZEN, OFFSET = 1001, 7, 2047, 1500


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    phase = np.linspace(0, 4 * np.pi, STEPS)[:, None, None] + rng.uniform(0, 7, (ENVS, 3))
    action = np.sin(phase) + 0.01 * rng.normal(size=phase.shape)
    action[:, SHAKES, 0] = (-1) ** np.arange(STEPS)
    action[20, SPIKES, 1] = 4
    action[:, FROZEN, 2] = 0
    qpos = 0.1 * rng.normal(size=(STEPS, ENVS, 1))
    qpos[:, OFFSET] += 0.3
    return {"qpos": qpos.astype(np.float32), "action": action.astype(np.float32)}


def suspects(history):
    with history.store.one_moment():
        choice = screening.choose(Region.of(history.store), np.zeros(0, int), 60 * STEPS)
    assert len(choice.rows.positions) <= 60 and len(choice.sample) >= 40
    return set(choice.suspects.tolist())


def test_the_scores_are_those_of_numpy(table):
    store = bs.from_arrays(logged.MODEL, dt=logged.DT, **table).store
    found = store.outliers(store.steps).result()
    own = found[found["channel"] == list(store.layout.fields).index("action")].reshape(6, 3)
    action = table["action"].astype(float)
    statistics = action.sum(0), np.abs(action).max(0), np.abs(np.diff(action, axis=0)).sum(0)
    for index, statistic in enumerate(statistics):
        distance = statistic - statistic.mean(0)
        for row, signed in zip(own[2 * index :], (distance, -distance), strict=False):
            assert row["position"].tolist() == signed.argmax(0).tolist()
            assert row["score"] == pytest.approx(signed.max(0) / np.abs(distance).mean(0), rel=1e-2)


@pytest.mark.parametrize("source", ["memory", "recording", "numpy", "jax", "trainer"])
def test_each_kind_of_odd_env_is_a_suspect(table, source, tmp_path):
    history = bs.from_arrays(logged.MODEL, dt=logged.DT, **table)
    with bs.Probe(logged.MODEL, "screened", (STEPS - 1) * logged.DT, logged.DT) as probe:
        if source == "recording":
            history.save(tmp_path / "a.zarr")
            history = bs.open(tmp_path / "a.zarr")
        elif source != "memory":
            # The ring has wrapped, and the rows that have left it had another odd env.
            earlier = {name: np.roll(each[:15], 1, axis=1) for name, each in table.items()}
            for rows in (earlier, table):
                logged.record(probe, jax.tree.map(jnp.asarray, rows) if source == "jax" else rows)
            history = bs.open("screened") if source == "trainer" else probe.history()
        found = suspects(history)
    assert found >= {SHAKES, SPIKES, FROZEN, OFFSET} and SHAKES + 1 not in found


@pytest.mark.slow
def test_a_tape_is_screened_inside_its_program(table):
    stop, rows = threading.Event(), jax.tree.map(jnp.asarray, table)
    with bs.Probe(logged.MODEL, "taped", (STEPS - 1) * logged.DT, logged.DT) as probe:
        scan = jax.jit(
            lambda tape: jax.lax.scan(lambda t, r: (probe.write(t, r), 0), tape, rows)[0]
        )

        def train():
            tape = probe.init({name: each[0] for name, each in rows.items()})
            while not stop.is_set():
                tape = jax.block_until_ready(scan(tape))

        (trainer := threading.Thread(target=train)).start()
        try:
            remote = bs.open("taped")
            until(lambda: len(remote.steps) == STEPS, "a full ring")
            assert suspects(remote) >= {SHAKES, SPIKES, FROZEN, OFFSET}
        finally:
            stop.set()
            trainer.join()


def test_envs_that_are_all_alike_have_no_suspect():
    history = bs.from_arrays(logged.MODEL, dt=logged.DT, qpos=np.full((STEPS, ENVS, 1), 0.1))
    assert suspects(history) == set()


@pytest.mark.usefixtures("own_checks")
def test_a_large_batch_has_its_odd_env_named_and_says_what_was_left_out(table, monkeypatch):
    seen = {}
    bs.check(title="some")(lambda history: seen.update(some=history.env_ids))
    bs.check(every_env=True)(lambda history: seen.update(all=history.env_ids))
    with bs.Probe(logged.MODEL, history=1.0, dt=logged.DT) as probe:
        logged.record(probe, table)
        *found, note = probe.history().explain()
        assert len(seen["some"]) == len(seen["all"]) == ENVS
        assert SHAKES in [each.env for each in found if each.kind == "chatter"]
        assert (
            note.text.startswith("All 2,048 envs were screened") and note.values["examined"] < ENVS
        )
        monkeypatch.setattr(screening, "_MAX_COPIED_BYTES", 1 << 16)
        probe.history().explain(env=5)
        assert 5 in seen["some"] and len(seen["some"]) < len(seen["all"]) == ENVS
