"""`rank`, `percentiles` and conditions against plain NumPy, on a ring, a trainer and a recording."""

import contextlib
import itertools
import threading

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import batchstudio as bs
from batchstudio.history import search, store
from batchstudio.history.ring import queries
from tests.support.tasks import bare_arm
from tests.support.trainers import MODEL

ENVS, ROWS = 5, 6
VALUES = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.5, -7.0] * 5 + [np.nan, np.inf, -np.inf])


def written(values):
    return {"qpos": np.zeros((ENVS, 1), np.float32)}, {"x": values[..., 0], "v": values}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Gives the same `[steps, envs, 2]` values to each kind of source. The rings have wrapped."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()
    loop, taped = (bs.Probe(MODEL, name, 0.5, 0.1) for name in ("looped", "taped"))
    data, channels = written(np.zeros((ENVS, 2), np.float32))
    tapes = [taped.init(data, **channels)]
    write = jax.jit(lambda tape, values: taped.write(tape, data, **written(values)[1]))
    tapes[0] = write(tapes[0], channels["v"])
    remote = bs.open("taped")

    @contextlib.contextmanager
    def each(values):
        for row in values:
            loop.record(data, **written(row)[1])
        loop.history().save(path := folder / str(next(numbers)))
        for row in values[:-1]:
            tapes[0] = jax.block_until_ready(write(tapes[0], row))

        def last():
            while not taped.recorder.session.paused_by:
                pass
            tapes[0] = jax.block_until_ready(write(tapes[0], values[-1]))

        (trainer := threading.Thread(target=last)).start()
        with remote.paused():
            yield loop.history(), remote, bs.open(path)
        trainer.join()

    yield each
    loop.close()
    taped.close()


def ranked(values, reduce, highest):
    """Returns (env, row, value) for every env, in the order that `rank` promises."""
    found = []
    for env, own in enumerate(values.T.tolist()):
        if bad := [row for row, value in enumerate(own) if not np.isfinite(value)]:
            found.append((0, 0, env, bad[0], own[bad[0]]))
            continue
        value = {"min": min, "max": max, "sum": sum, "mean": np.mean, "last": lambda v: v[-1]}[
            reduce
        ](own)
        row = own.index(value) if reduce in ("min", "max") else len(own) - 1
        found.append((1, -value if highest else value, env, row, value))
    return [each[2:] for each in sorted(found, key=lambda each: each[:3])]


@settings(max_examples=25)
@given(
    values=arrays.arrays(
        np.float32,
        st.tuples(st.integers(ROWS, 2 * ROWS), st.just(ENVS), st.just(2)),
        elements=VALUES,
        fill=st.nothing(),
    ),
    order=st.sampled_from([None, "highest", "lowest"]),
    part=st.sampled_from([slice(None), slice(1, 4), slice(0, None, 2), slice(5, None)]),
    k=st.sampled_from([1, 3, 99]),
)
def test_ranks_and_percentiles_agree_with_numpy(sources, values, order, part, k):
    held = values[-ROWS:][part].astype(float)
    finite = [[value for value in row if np.isfinite(value)] for row in held[..., 0]]
    bands = [np.percentile(row, [5, 50, 95, 100]) if row else [np.nan] * 4 for row in finite]
    with sources(values) as histories, pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_BLOCK_VALUES", 2 * ENVS)
        for history, reduce in itertools.product(histories, ["min", "max", "mean", "sum", "last"]):
            steps, highest = (
                history.steps[part],
                order == "highest" or (not order and reduce == "max"),
            )
            for channel, component, own in [("x", None, held[..., 0]), ("v", -1, held[..., 1])]:
                hits = history.rank(
                    channel, reduce, k, order=order, steps=steps, component=component
                )
                wanted = [
                    (env, steps[row], value) for env, row, value in ranked(own, reduce, highest)
                ]
                np.testing.assert_allclose(hits, wanted[:k], rtol=1e-6)
        for history in histories:
            steps = history.steps[part]
            got = history.percentiles("x", [5, 50, 95, 100], steps=steps)
            np.testing.assert_allclose(got, bands, atol=1e-5)
            norms = {env: value for env, _, value in ranked(np.hypot(*held.T).T, "max", True)}
            hits = {hit.env: hit.value for hit in history.rank("v", "max", 99, steps=steps)}
            np.testing.assert_allclose(
                [hits[env] for env in norms], list(norms.values()), rtol=1e-6
            )


def test_row_0_of_a_simulation_has_no_reward(counter, tmp_path):
    assert counter.history.rank("reward") == []
    counter.step(3)
    counter.history.save(tmp_path / "run")
    for history in (counter.history, bs.open(tmp_path / "run")):
        assert history.rank("reward", k=2) == [(0, 1, 2.0), (1, 1, 2.0)]
        assert history.rank("qpos", k=1) == [(0, 0, 0.0)]


def test_failures_are_early_ends_and_divergences_but_not_truncations():
    qpos, done = np.zeros((6, 4, 1)), np.zeros((6, 4), bool)
    qpos[4:, 0], done[2, 3], done[5, 3], truncated = np.nan, True, True, done.copy()
    truncated[1, 1] = True
    history = bs.from_arrays(MODEL, qpos=qpos, done=done, truncated=truncated)
    assert [hit[:2] for hit in history.failures()] == [(3, 2), (0, 4)]


@pytest.fixture(scope="module")
def swings():
    with bs.Probe(bare_arm(), "swings") as probe:
        qpos = np.array([[0.1, -2], [0.1, 2], [3, 0], [np.nan, 0]])
        probe.record(
            {"qpos": qpos}, done=[1, 1, 0, 0], truncated=[1, 0, 0, 0], **{"my cost": qpos[:, 1]}
        )
        return probe.history()


@pytest.mark.parametrize(
    ("text", "envs"),
    [
        ("qpos[1]<-1", [0]),
        (" abs( qpos[b] ) >= 2 ", [0, 1]),
        ("qpos[a] == 0.1", [0, 1]),
        ("qpos > 2.5", [2]),
        ("unhealthy or ends early", [1, 3]),
        ("done and qpos[-1] > 0 or qpos[0] > 1e0", [1, 2]),
        ("'my cost' < \N{MINUS SIGN}.5", [0]),
    ],
)
def test_a_condition_means_what_it_says(swings, text, envs):
    ring = swings.store
    table = queries.ConditionTable.of(
        ring.layout, search.condition_of(ring, text, with_derived=False)
    )
    met = ring.run(queries.meets, ring.layout, np.int32(0), table)
    assert np.flatnonzero(met.result()).tolist() == envs


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("qpso < 1", 0, "Did you mean 'qpos'"),
        ("done or qpos[2] < 1", 13, "components are 0 to 1"),
        ("qpos[c] < 1", 5, "Unknown component of qpos: 'c'"),
        ("qpos[0] = 1", 8, "Expected one of"),
        ("qpos < 1,5", 7, "Expected a number"),
        ("qpos < 1 && done", 9, "`and`, `or` or the end"),
        ("qpos < 1e99", 7, "too large"),
        ("__import__('os').getcwd()", 0, "Unknown channel"),
        ("", 0, "a channel's name"),
    ],
)
def test_a_condition_that_does_not_parse_is_pointed_at(swings, text, place, cause):
    with pytest.raises(bs.Error, match=cause) as raised:
        search.condition_of(swings.store, text, with_derived=False)
    assert str(raised.value).endswith(f"\n  {text}\n  {' ' * place}^")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"channel": "qpso"}, "Did you mean 'qpos'"),
        ({"channel": "qpos", "component": 2}, "components are 0 to 1"),
        ({"channel": "done", "component": 1}, "it is a scalar"),
        ({"channel": "act"}, "is empty"),
        ({"channel": "qpos", "reduce": "avg"}, "Unknown reduction"),
        ({"channel": "qpos", "order": "high"}, "Did you mean 'highest'"),
        ({"channel": "qpos", "steps": range(5)}, "Step 4 is not in this history"),
    ],
)
def test_rank_refuses_bad_input(swings, arguments, message):
    with pytest.raises(bs.Error, match=message):
        swings.rank(**arguments)
