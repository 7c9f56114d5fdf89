"""Rows that a `Recorder` writes in blocks, against the table that they were taken from."""

import concurrent.futures
import threading

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.probe.recorder import Recorder
from batchstudio.probe.settings import EnvDescription, ProbeOptions
from tests.support.trainers import MODEL

STEPS, ENVS = 100, 3


class Trainer:
    """Queues each step's number as its row. Its `qpos` is the step.

    Attributes:
        failing: The steps whose block cannot be unpacked.
        blocks: The steps of each block that was unpacked, by the thread that did it.
    """

    def __init__(self, **options):
        random = np.random.default_rng(0)
        self.table = {
            "qpos": np.arange(STEPS, dtype=np.float32)[:, None, None].repeat(ENVS, 1),
            "reward": random.integers(9, size=(STEPS, ENVS)).astype(np.float32),
            "terminated": random.random((STEPS, ENVS)) < 0.1,
        }
        self.failing, self.blocks = set(), {}
        self.recorder = Recorder(EnvDescription(MODEL, 0.1), ProbeOptions("blocks", **options))
        self.recorder.begin_blocks(0, self.unpack)
        self.blocks.clear()

    def unpack(self, steps):
        self.blocks.setdefault(threading.current_thread(), []).append(steps)
        if self.failing.intersection(steps):
            raise MemoryError("The card is full.")
        return {name: np.concatenate(each[steps]) for name, each in self.table.items()}

    def run(self, stop):
        for step in range(self.recorder.next_step, stop):
            self.recorder.add(step)


@pytest.fixture
def trainer():
    made = []
    yield lambda **options: made.append(Trainer(**options)) or made[-1]
    for each in made:
        each.recorder.close()


def test_blocks_count_episodes_as_single_rows_do_also_around_the_rings_end(trainer):
    run = trainer(history=4.0)
    run.run(70)
    run.recorder.restart([1])
    run.run(STEPS)
    steps, totals, expected = np.zeros(ENVS), np.zeros(ENVS), []
    for step, (reward, done) in enumerate(zip(*list(run.table.values())[1:], strict=True)):
        if step == 70:
            steps[1] = totals[1] = 0
        expected.append((steps := steps + 1, totals := totals + reward))
        steps, totals = np.where(done, 0, steps), np.where(done, 0, totals)
    history = run.recorder.history()
    assert history.steps == range(59, 100)
    assert history.read("qpos", 2).ravel().tolist() == list(history.steps)
    found = np.stack([history.read("episode_step"), history.read("episode_reward")], axis=1)
    np.testing.assert_array_equal(found, expected[59:])
    assert max(map(len, run.blocks[threading.current_thread()])) == 10


def test_a_nan_reward_spoils_only_its_own_episodes_total_in_a_block(trainer):
    run = trainer(history=20.0)
    run.table["reward"][:, 0], run.table["terminated"][:, 0] = 1, np.arange(STEPS) == 6
    run.table["reward"][4, 0] = np.nan
    run.run(10)
    totals = run.recorder.history().read("episode_reward", 0).ravel()
    np.testing.assert_array_equal(totals, [1, 2, 3, 4, np.nan, np.nan, np.nan, 1, 2, 3])


def test_a_lost_block_shifts_no_later_row_and_is_not_shown(trainer, tmp_path, caplog):
    run = trainer(history=20.0, log=tmp_path, log_every=50, answer_every=40)
    run.failing = {36}
    run.table["qpos"][10, 1] = run.table["qpos"][60, 2] = np.nan
    run.run(40)
    assert run.recorder.history().steps == range(32)
    run.recorder.set_models({"body_mass": [[0, 7]]}, [0])
    run.recorder.tag(train_step=40)
    run.run(STEPS)
    history = run.recorder.history()
    assert history.read("qpos", 0).ravel().tolist() == list(history.steps) == list(range(40, 100))
    assert history.frame(0, 40).model.body_mass[1] == 7
    run.recorder.close()
    logged = bs.Run(tmp_path)
    incidents = [clip for clip in logged.clips if clip.why == "incident"]
    assert [(clip.worst_env, clip.step) for clip in incidents] == [(1, 10), (2, 60)]
    steps, values = logged.curve("reward")
    kept = np.delete(run.table["reward"][:50], range(32, 40), axis=0)
    assert steps.tolist() == [49, 99]
    assert values[0, 1] == pytest.approx(np.median(kept.mean(axis=0)))
    assert caplog.text.count("The card is full") == 1 and "The log lacks" not in caplog.text


def test_a_viewer_reads_only_what_the_trainers_thread_has_written(trainer):
    run = trainer(history=20.0)
    run.run(40)
    remote = bs.open("blocks")
    assert remote.read("qpos", 0).ravel().tolist() == list(range(32))
    run.run(64)
    assert remote.snapshot().read("qpos", 0).ravel().tolist() == list(range(64))
    assert list(run.blocks) == [threading.current_thread()]


def test_a_recorder_takes_its_rows_in_one_way(trainer):
    recorder = trainer().recorder
    with pytest.raises(bs.Error, match="gets its rows from its env"):
        recorder.record({"qpos": np.zeros((ENVS, 1))})
    with pytest.raises(bs.Error, match="has rows already"):
        recorder.begin_blocks(0, dict)
    with pytest.raises(bs.Error, match="0 to 2"):
        recorder.restart([ENVS])
    with bs.Probe(MODEL) as probe, pytest.raises(bs.Error, match="Call begin_blocks"):
        probe.recorder.add(0)


def test_a_row_for_which_there_is_no_memory_shifts_no_later_row(monkeypatch, caplog):
    def run_out_of_memory(*_):
        raise MemoryError("The card is full.")

    with bs.Probe(MODEL) as probe:
        for step in range(9):
            with monkeypatch.context() as patch:
                if step == 4:
                    # A missing channel has to be filled in, which takes memory.
                    patch.setattr(type(probe.recorder.plan.library), "full", run_out_of_memory)
                reward = None if step == 4 else np.ones(ENVS)
                probe.record({"qpos": np.full((ENVS, 1), float(step))}, reward=reward)
            probe.record({"qpos": np.zeros((ENVS + 1, 1))}, reward=np.ones(ENVS + 1))
        history = probe.history()
    assert history.read("qpos", 0).ravel().tolist() == list(history.steps) == [5, 6, 7, 8]
    assert "The card is full" in caplog.text


def test_the_trainers_own_history_does_not_wait_for_a_viewers_pause(trainer):
    run = trainer(history=20.0)
    run.run(40)
    remote = bs.open("blocks")
    with concurrent.futures.ThreadPoolExecutor() as pool, remote.paused():
        assert pool.submit(run.recorder.history).result(20).steps == remote.steps == range(32)
    assert run.recorder.history().steps == range(40)
