"""What each form of `Probe` keeps, in its own process, and what it refuses."""

import functools
import logging
import threading
import types

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import batchstudio as bs
from tests.support import compiles
from tests.support.running import Command, until
from tests.support.tasks import PUCK, bare_arm
from tests.support.trainers import MODEL, heavier


@pytest.fixture
def probe():
    made = []

    def make(model=MODEL, **options):
        made.append(bs.Probe(model, **{"name": f"p{len(made)}", "dt": 0.1, "history": 1} | options))
        return made[-1]

    yield make
    for each in made:
        each.close()


def test_a_loop_of_plain_arrays_keeps_doubles_and_counts_episodes(probe):
    random, recorder = np.random.default_rng(0), probe()
    qpos, rewards, buffer = (
        random.normal(size=(25, 3, 1)),
        random.normal(size=(25, 3)),
        np.zeros((3, 1)),
    )
    for step in range(25):
        buffer[:] = qpos[step]
        done = [step == 16, step in (17, 20), False]
        data = types.SimpleNamespace(qpos=buffer)
        recorder.record(data, reward=rewards[step], done=done, metrics={"a": {"b": rewards[step]}})
    history = recorder.history()
    assert history.steps == range(14, 25)
    np.testing.assert_array_equal(history.read("qpos"), qpos[14:])
    np.testing.assert_array_equal(history.read("metrics/a/b"), rewards[14:])
    assert history.frame(2).data.qpos[0] == qpos[-1, 2, 0]
    ends = [(0, range(17)), (1, range(18)), (1, range(18, 21))]
    assert [each[:2] for each in history.episodes()] == ends
    totals = [rewards[steps, env].sum() for env, steps in ends]
    assert [each.total_reward for each in history.episodes()] == pytest.approx(totals, abs=1e-5)


@pytest.mark.slow
def test_a_loop_of_mjx_data_has_each_envs_model_and_the_engines_contacts():
    model = mujoco.MjModel.from_xml_string(
        PUCK.replace('contype="0" conaffinity="0"', "").replace(' gravity="0 0 0"', "")
    )
    batched, axes = heavier(mjx.put_model(model), jax.random.split(jax.random.PRNGKey(0), 3))
    with bs.Probe(model, "puck", 1.0, model=(batched, axes)) as recorder:
        data = jax.vmap(lambda _: mjx.make_data(model))(jnp.arange(3))
        step = jax.jit(jax.vmap(mjx.step, (axes, 0)))
        for _ in range(70):
            recorder.record(data := step(batched, data))
        frame = recorder.history().frame(2)
        np.testing.assert_array_equal(frame.channels["qvel"], data.qvel[2])
        assert frame.model.body_mass[1] == batched.body_mass[2, 1] > 1
        assert frame.contacts.source == "mjx"
        assert frame.contacts.normal_force.sum() == pytest.approx(
            9.81 * frame.model.body_mass[1], rel=0.02
        )


@pytest.mark.slow
def test_a_loop_takes_mujoco_warps_own_data(probe):
    from mujoco.mjx.third_party import mujoco_warp

    model = bare_arm()
    data = mujoco_warp.make_data(model, nworld=3)
    recorder, rows = probe(model), np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    for qpos in rows:
        data.qpos.assign(qpos)
        recorder.record(data)
    np.testing.assert_array_equal(recorder.history().read("qpos"), rows)
    assert recorder.history().channels["xfrc_applied"] == (3, 6)
    assert recorder.history().store.origin.backend == "warp"
    assert recorder.history().read("eq_active").dtype == bool


@pytest.mark.gpu
def test_arrays_on_a_gpu_are_recorded_there(probe):
    class Foreign:
        def __init__(self, array):
            self.shape, self.__dlpack__ = array.shape, array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    recorder, qpos = probe(), jnp.arange(3.0)[:, None]
    with jax.transfer_guard_device_to_host("disallow"):
        recorder.record({"qpos": Foreign(qpos)})
    np.testing.assert_array_equal(recorder.history().read("qpos")[0], qpos)
    assert recorder.history().store.place != "cpu"


def test_a_sliced_or_expanded_tensor_on_a_gpu_is_packed_first(probe, monkeypatch):
    class Tensor:
        """Says that it is on a GPU, so that it goes to JAX, which refuses its strides there too."""

        def __init__(self, array):
            self.array, self.shape = array, array.shape

        def __dlpack_device__(self):
            return 2, 0

        def contiguous(self):
            return Tensor(np.ascontiguousarray(self.array))

        def clone(self):
            return Tensor(self.array.copy())

        def data_ptr(self):
            return self.array.ctypes.data

    def take_if_aligned(tensor):
        assert tensor.data_ptr() % 16 == 0
        return take(tensor.array)

    take = jnp.from_dlpack
    monkeypatch.setattr(jnp, "from_dlpack", take_if_aligned)
    obs = np.arange(12, dtype=np.float32).reshape(3, 4)
    expanded = np.lib.stride_tricks.as_strided(obs, (3, 4), (0, 4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="strid"):
        take(obs[:, 2])
    recorder = probe()
    recorder.record(
        {"qpos": Tensor(obs[:, :1])},
        reward=Tensor(obs[:, 2]),
        goal=Tensor(expanded),
        row=Tensor(obs[1, 1:]),
    )
    assert recorder.history().read("reward").tolist() == [[2, 6, 10]]
    assert recorder.history().read("row").tolist() == [[5, 6, 7]]
    assert recorder.history().read("goal").tolist() == [[[0, 1, 2, 3]] * 3]


ON_TWO_DEVICES = """
import jax, numpy as np, batchstudio as bs
from batchstudio.history.ring import jax_devices
from tests.support.trainers import MODEL

first, second = jax.devices()
both = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
asked, values = [], np.arange(4, dtype=np.float32)
jax_devices.free_bytes = lambda device: asked.append(device) or 1 << 30
for home in (second, both):
    with bs.Probe(MODEL) as probe:
        for step in range(3):
            qpos = jax.device_put(values[:, None] + step, home)
            probe.record({"qpos": qpos}, reward=jax.device_put(values, first), done=values > 2)
        history = probe.history()
        assert history.store.blocks["float32"].devices() == qpos.devices()
        assert history.read("qpos", 3).ravel().tolist() == [3, 4, 5]
        assert history.rank("reward", "max")[0].env == 3
assert asked[0] == second
"""


@pytest.mark.slow
def test_channels_on_other_devices_are_brought_to_that_of_qpos(tmp_path):
    with Command(
        tmp_path, program=("-c", ON_TWO_DEVICES), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"
    ) as command:
        assert command.process.wait(200) == 0, command.output


def test_without_the_cpu_backend_a_tape_is_refused_before_anything_compiles(probe, monkeypatch):
    recorder = probe()
    jax.devices()
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": "cuda"})
    for start in (lambda: recorder.init(GOOD), lambda: recorder.wrap(print)):
        with pytest.raises(bs.Error, match="Set JAX_PLATFORMS=cuda,cpu"):
            start()
    recorder.record(GOOD)
    assert recorder.history().steps == range(1)


def test_a_loop_has_compiled_a_viewers_queries_before_it_is_held(probe):
    recorder = probe(name="warm")
    for _ in range(3):
        recorder.record(GOOD, reward=np.arange(3, dtype=np.float32))
    remote = bs.open("warm")
    with compiles.counted() as compiled, remote.paused():
        assert remote.rank("reward", "max")[0].env == 2
        assert remote.percentiles("reward", [50]).tolist() == [[1]] * 3
        assert remote.snapshot().steps == range(3)
    assert compiled == []


def run_tape(recorder, envs, count, plant=None, method="write"):
    """Returns a tape, and a call that writes `count` more rows, whose `qpos` is the step."""

    @functools.partial(jax.jit, donate_argnums=0)
    def run(tape, first):
        def write(tape, step):
            qpos = jnp.full((envs, 1), step, jnp.float32)
            if plant:
                qpos = jnp.where(
                    (jnp.arange(envs)[:, None] == plant[0]) & (step >= plant[1]), jnp.nan, qpos
                )
            reward = -qpos[:, 0] - jnp.arange(envs)
            return getattr(recorder, method)(tape, {"qpos": qpos}, reward=reward), None

        return jax.lax.scan(write, tape, first + jnp.arange(count))[0]

    return lambda: recorder.init({"qpos": jnp.zeros((envs, 1))}, reward=jnp.zeros(envs)), run


@pytest.mark.parametrize("every", [1, 2])
def test_a_tape_is_read_until_it_is_donated_and_a_new_one_counts_on(probe, every):
    recorder = probe(answer_every=every)
    init, run = run_tape(recorder, 4, 15)
    tape = init()
    assert recorder.history(tape).steps == range(0)
    old = recorder.history(tape := run(tape, 0))
    assert old.read("qpos", 1).ravel().tolist() == list(range(4, 15))
    tape = run(tape, 15)
    with pytest.raises(bs.Error, match="donated"):
        old.read("qpos")
    assert recorder.history(tape).steps == range(19, 30)
    fresh = recorder.history(run(init(), 100))
    assert fresh.steps == range(34, 45)
    assert fresh.read("qpos", 0).ravel().tolist() == list(range(104, 115))


@pytest.mark.parametrize("compiled", [False, True])
def test_appended_rows_are_tested_and_shown_when_the_tape_is_answered(probe, compiled):
    recorder, stop = probe(name="outer", history=5), threading.Event()
    init, run = run_tape(recorder, 4, 20, method="append")
    answer = jax.jit(recorder.answer, donate_argnums=0) if compiled else recorder.answer
    assert "callback" not in run.lower(init(), 0).as_text()
    tapes = [jax.block_until_ready(answer(init()))]

    def train():
        for first in range(0, 10**6, 20):
            tapes[0] = jax.block_until_ready(answer(run(tapes[0], first % 100)))
            if stop.is_set():
                return

    address = tapes[0].blocks["float32"].unsafe_buffer_pointer()
    (trainer := threading.Thread(target=train)).start()
    try:
        remote = bs.open("outer")
        with remote.paused(until="reward < -49.5 and qpos < 47.5 and qpos > 46.5") as hit:
            assert (hit.env, hit.step % 100, remote.steps[-1] - hit.step) == (3, 47, 12)
            assert remote.read("qpos", 0).ravel().tolist() == list(range(9, 60))
    finally:
        stop.set()
        trainer.join()
    assert tapes[0].blocks["float32"].unsafe_buffer_pointer() == address


def test_an_incident_among_appended_rows_is_saved_or_said_to_be_lost(probe, tmp_path, caplog):
    for step in (25, 2):
        recorder = probe(incidents=tmp_path)
        init, run = run_tape(recorder, 4, 30, plant=(1, step), method="append")
        jax.block_until_ready(recorder.answer(run(init(), 0)))
    assert [path.name for path in tmp_path.iterdir()] == ["p0-env1-step25.zarr"]
    assert "Env 1 had one at step 2, which had left the ring" in caplog.messages[-1]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.slow
def test_a_ranking_of_many_envs_is_one_question_to_a_trainer(probe, monkeypatch, double):
    recorder, stop, envs = probe(name="many", answer_every=1), threading.Event(), 9000
    init, run = run_tape(recorder, envs, 5)

    def train():
        with jax.enable_x64(double):
            tape = init()
            while not stop.is_set():
                tape = jax.block_until_ready(run(tape, 0))

    (trainer := threading.Thread(target=train)).start()
    try:
        remote, asked = bs.open("many"), []
        arrays = recorder.recorder.session.store.arrays
        (send,) = arrays._asks
        monkeypatch.setattr(arrays, "_asks", [lambda each: asked.append(each) or send(each)])
        until(lambda: len(remote.steps) > 5, "a whole scan")
        hits = remote.rank("reward", k=envs)
        assert [(hit.env, hit.value) for hit in hits] == [(e, -4 - e) for e in range(envs)][::-1]
        assert len(asked) == 1
    finally:
        stop.set()
        trainer.join()


@pytest.mark.parametrize("form", ["loop", "tape"])
def test_a_nan_in_one_env_of_256_is_one_incident_with_the_steps_before(
    probe, tmp_path, caplog, form
):
    recorder = probe(incidents=tmp_path / "found", history=2, answer_every=5)
    if form == "tape":
        init, run = run_tape(recorder, 256, 44, plant=(77, 42))
        jax.block_until_ready(run(init(), 0))
    else:
        for step in range(44):
            qpos = np.full((256, 1), step, np.float32)
            qpos[77] = np.nan if step >= 42 else step
            recorder.record({"qpos": qpos})
        recorder.close()
    (path,) = (tmp_path / "found").iterdir()
    incident = bs.open(path)
    assert (incident.env_ids, incident.steps[-1]) == ([77], 42)
    assert len(incident.steps) >= 20
    np.testing.assert_array_equal(incident.read("qpos").ravel(), [*incident.steps[:-1], np.nan])
    (line,) = caplog.messages
    assert line.startswith("Env 77 turned unhealthy (qpos[joint0] is NaN) at step 42.")
    assert line.endswith(f"batchstudio replay {path}")


@pytest.mark.parametrize("when", ["reward < -9.5", lambda row: row["reward"] < -9.5])
def test_the_users_condition_gives_a_bounded_number_of_incidents(probe, tmp_path, when):
    recorder = probe(incidents=tmp_path, when=when, max_incidents=3)
    init, run = run_tape(recorder, 8, 30)
    jax.block_until_ready(run(init(), 0))
    recorder.close()
    names = sorted(path.name for path in tmp_path.iterdir())
    # The first and the newest stay, and a repeat has made way.
    assert names == ["p0-env0-step10.zarr", "p0-env5-step5.zarr", "p0-env7-step3.zarr"]
    assert bs.open(tmp_path / names[2]).read("incident").ravel().tolist() == [0, 0, 0, 1]


def test_an_env_that_has_met_the_condition_has_another_incident_when_it_diverges(probe, tmp_path):
    init, run = run_tape(probe(incidents=tmp_path, when="reward < -9.5"), 1, 30, plant=(0, 20))
    jax.block_until_ready([run(init(), 0), run(init(), 0)])
    names = sorted(path.name for path in tmp_path.iterdir())
    # The condition counts once, but the second tape's NaN is an incident of its own.
    assert names == ["p0-env0-step10.zarr", "p0-env0-step20.zarr", "p0-env0-step50.zarr"]


def test_a_folder_or_socket_that_cannot_be_made_is_logged_once(
    probe, tmp_path, caplog, monkeypatch
):
    def refuse(path):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").touch()
    monkeypatch.setattr("batchstudio.link.address.listen", refuse)
    recorder = probe(incidents=tmp_path / "file" / "below", when="reward < -2")
    init, run = run_tape(recorder, 8, 30)
    assert recorder.history(run(init(), 0)).steps[-1] == 29
    said = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [line.partition(". ")[0] for line in said if "cannot" in line] == [
        "batchstudio cannot open its socket",
        f"batchstudio cannot save an incident in {tmp_path}/file/below",
    ]


GOOD = {"qpos": np.zeros((3, 1), np.float32)}


@pytest.mark.parametrize(
    ("data", "channels", "message"),
    [
        ({"qpos": np.zeros(1)}, {}, "not batched"),
        ({"qpos": np.zeros((3, 2))}, {}, r"\(3, 2\), but this model calls for \(3, 1\)"),
        ({"qvel": np.zeros((3, 1))}, {}, "no qpos"),
        (GOOD | {"qvell": np.zeros((3, 1))}, {}, "Did you mean 'qvel'"),
        ([1, 2], {}, "not list"),
        (GOOD | {"qvel": np.zeros((4, 1))}, {}, "qvel is not batched"),
        (GOOD, {"reward": 1.0}, "reward is not batched"),
        (GOOD, {"reward": np.zeros((3, 2))}, "reward has the shape"),
        (GOOD, {"health": np.zeros(3)}, "taken"),
        (GOOD, {"who": ["a", "b", "c"]}, "must be numbers"),
    ],
)
def test_bad_data_is_named_at_the_first_call(probe, data, channels, message):
    for call in ("record", "init"):
        with pytest.raises(bs.Error, match=message):
            getattr(probe(), call)(data, **channels)


def test_a_tape_refuses_other_channels_than_it_was_made_for_until_it_has_a_row(probe, caplog):
    recorder = probe()
    tape = recorder.init(GOOD, obs=np.zeros((3, 2), np.int32))
    for channels, message in [
        ({"obs": np.zeros((3, 4), np.int32)}, r"was \(3, 2\), and is now \(3, 4\)"),
        ({}, "is now missing"),
        ({"obs": np.zeros((3, 2), np.int32), "new": np.zeros(3)}, "not in the first row"),
    ]:
        with pytest.raises(bs.Error, match=message):
            recorder.write(tape, GOOD, **channels)
    tape = jax.block_until_ready(recorder.write(tape, GOOD, obs=np.ones((3, 2), np.int32)))
    tape = recorder.write(tape, GOOD)
    assert recorder.history(tape).read("obs", 0).tolist() == [[[1, 1]], [[0, 0]]]
    assert "is now missing" in caplog.text


def test_bad_options_are_refused(probe):
    first = probe(name="a/b %s")
    with pytest.raises(bs.Error, match="'a/b %s' is in use"):
        probe(name="a/b %s")
    first.close()
    probe(name="a/b %s")
    with pytest.raises(bs.Error, match="It fits with history="):
        probe(history=1e13).record(GOOD)
    with pytest.raises(bs.Error, match="Expected a number"):
        probe(incidents="x", when="reward < low")
    with pytest.raises(bs.Error, match="Inside jit, use init and write"):
        jax.jit(probe().record)(GOOD)
    with pytest.raises(bs.Error, match=r"no trainer has that name. Did you mean 'p2'"):
        bs.open("p22")
    with pytest.raises(bs.Error, match="is busy"):
        bs.open("p2", timeout=0.1)
