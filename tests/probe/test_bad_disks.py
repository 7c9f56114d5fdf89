"""A disk that hangs, is full or is small costs training nothing, and loses no incident."""

import contextlib
import errno
import pathlib
import resource
import signal
import tempfile
import threading

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.history.runs import run_folder
from batchstudio.probe import disk_queue, run_start
from batchstudio.probe.clips import ClipSaver, IncidentFolder
from batchstudio.probe.faults import Faults
from batchstudio.probe.run_space import RunSpace
from batchstudio.probe.run_writer import RunWriter
from batchstudio.probe.settings import Rank
from batchstudio.probe.tags import Tagger
from tests.support import logged
from tests.support.logged import DT, MODEL

PLACES = ["log", "incidents"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(disk_queue, "_RETRY_SECONDS", 0.05)


@contextlib.contextmanager
def full_disk():
    """Lets no file of this process grow, in whichever library it is written."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def with_nans(steps, *places):
    table = logged.rows(steps)
    for step, env in places:
        table["reward"][step, env] = np.nan
    return table


def incidents(folder):
    found = [clip for clip in bs.Run(folder).clips if clip.why == "incident"]
    for clip in found:
        assert np.isnan(clip.history.frame(clip.worst_env).channels["reward"])
    return [(clip.step, clip.worst_env) for clip in found]


@contextlib.contextmanager
def saver(folder, limit=1 << 30):
    """Yields a `ClipSaver` for `folder/run` and `folder/found`, and a store to copy from."""
    faults = Faults()
    run = RunWriter(run_start.LogFolder(folder / "run"), Rank(), 100, limit, faults)
    found = IncidentFolder(folder / "found", "p", faults)
    with bs.Probe(MODEL, history=2.0, dt=DT) as probe:
        logged.record(probe, logged.rows(100))
        yield ClipSaver(Tagger(faults), run, found), probe.history().store
    run.close(100)
    found.queue.close()


@pytest.mark.parametrize("place", PLACES)
def test_a_disk_that_hangs_is_waited_for_once(tmp_path, monkeypatch, place):
    monkeypatch.setattr(disk_queue, "_PATIENCE_SECONDS", 0.2)
    gate, write = threading.Event(), pathlib.Path.write_bytes

    def hanging(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        gate.wait()
        write(*arguments)

    with bs.Probe(MODEL, history=1.0, dt=DT, **{place: tmp_path}) as probe:
        monkeypatch.setattr(pathlib.Path, "write_bytes", hanging)
        logged.record(probe, with_nans(50, (10, 1)))
        # A second wait would never end.
        monkeypatch.setattr(disk_queue, "_PATIENCE_SECONDS", 1e6)
        logged.record(probe, with_nans(50, (10, 2)))
        gate.set()
    assert incidents(tmp_path) == [(10, 1), (60, 2)]


def test_a_disk_that_hangs_for_good_lets_the_probe_close(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk_queue, "_LAST_PATIENCE_SECONDS", 0.2)
    gate = threading.Event()
    with bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path) as probe:
        monkeypatch.setattr(pathlib.Path, "write_bytes", lambda *_: gate.wait() and 1 / 0)
        logged.record(probe, logged.rows(20))
    assert "still cannot write its log" in caplog.messages[-1]
    gate.set()


@pytest.mark.parametrize("has_run", [False, True])
def test_a_disk_that_hangs_at_the_start_gets_the_log_later(tmp_path, monkeypatch, has_run):
    if has_run:
        logged.log(tmp_path / "run", logged.rows(20))
    gate, check = threading.Event(), run_folder.check_target
    with monkeypatch.context() as hung:
        hung.setattr(disk_queue, "_PATIENCE_SECONDS", 0.2)
        hung.setattr(run_folder, "check_target", lambda path: gate.wait() and check(path))
        probe = bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path / "run")
    with probe:
        logged.record(probe, with_nans(30, (10, 1)))
        gate.set()
    assert incidents(tmp_path / ("run-2" if has_run else "run")) == [(10, 1)]
    assert len(bs.Run(tmp_path / "run").parts) == 1


def test_a_resumed_run_that_is_taken_while_its_disk_hangs_goes_on_beside_it(tmp_path, monkeypatch):
    logged.log(tmp_path / "run", logged.rows(20))
    asked, gate, create = threading.Event(), threading.Event(), run_start.create_journal

    def second_to_create(place):
        asked.set()
        gate.wait()
        if place.earlier:
            place.journal.touch()
        return create(place)

    monkeypatch.setattr(run_start, "create_journal", second_to_create)
    with monkeypatch.context() as hung:
        hung.setattr(disk_queue.DiskQueue, "wait_for", lambda *_: asked.wait(60))
        probe = bs.Probe(MODEL, history=1.0, dt=DT, log=tmp_path / "run")
    with probe:
        logged.record(probe, with_nans(30, (10, 1)))
        gate.set()
    assert incidents(tmp_path / "run-2") == [(2010, 1)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_disk_that_is_full_for_a_while_loses_nothing(tmp_path, place, from_the_start):
    with contextlib.ExitStack() as closing, contextlib.ExitStack() as full:
        if from_the_start:
            full.enter_context(full_disk())
        probe = bs.Probe(MODEL, history=1.0, dt=DT, log_every=50, **{place: tmp_path})
        closing.enter_context(probe)
        full.enter_context(full_disk())
        logged.record(probe, with_nans(100, (10, 1), (70, 2)))
    assert incidents(tmp_path) == [(10, 1), (70, 2)] and not list(tmp_path.rglob(".*"))
    if place == "log":
        run = bs.Run(tmp_path)
        assert sum(point.rows for point in run.reader.read().points) == 100
        assert len(run.clips) >= 4 and not run.reader.read().is_live


def test_a_disk_that_stays_full_holds_the_first_and_the_newest_incident(monkeypatch):
    monkeypatch.setattr(disk_queue, "_MAX_BYTES", 25)
    has_room, written = threading.Event(), []

    def write(number):
        if not has_room.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(number)

    queue = disk_queue.DiskQueue("write", Faults())
    for number in range(9):
        lane = disk_queue.Lane.INCIDENT if number < 6 else disk_queue.Lane.CLIP
        queue.add(lane, lambda number=number: write(number), 10)
    has_room.set()
    queue.close()
    assert sorted(written) == [0, 5, 8]


def test_no_temporary_folder_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    logged.log(tmp_path / "run", with_nans(30, (10, 1)), incidents=tmp_path / "found")
    assert incidents(tmp_path / "run") == incidents(tmp_path / "found") == [(10, 1)]


def test_the_newest_incident_is_kept_however_small_the_limit_and_the_curves_go_on(tmp_path):
    run = logged.log(tmp_path, with_nans(100, (10, 1), (70, 2)), log_every=50, log_limit=9000)
    assert incidents(tmp_path) == [(70, 2)] and run.curve("reward")[0][-1] == 99


def test_the_clips_of_bad_intervals_are_thinned_last(tmp_path):
    (tmp_path / "clips").mkdir()
    space, scores = RunSpace(tmp_path, 12_100, 1, []), np.random.default_rng(0).random(200)
    scores[[37, 38, 120]] = -5
    for step, score in enumerate(scores):
        assert space.make_room(1000, "periodic")
        (tmp_path / "clips" / str(step)).touch()
        space.add_clip(run_folder.SavedClip(step, "periodic", {}, str(step), [0], score, 0), 1000)
    kept = sorted(int(path.name) for path in (tmp_path / "clips").iterdir())
    assert len(kept) == 12 and {0, 37, 38, 120, 199} < set(kept) and np.diff(kept).max() < 45


def test_two_clips_of_one_step_have_a_file_each(tmp_path):
    with saver(tmp_path) as (clips, store):
        for env in (3, 4):
            clips.save(clips.copy(store, "periodic", range(50, 60), np.array([env])))
    assert [clip.history.env_ids for clip in bs.Run(tmp_path / "run").clips] == [[3], [4]]


def test_an_incident_is_removed_whether_or_not_it_has_been_written(tmp_path):
    with saver(tmp_path) as (clips, store):
        a, b, c = (clips.copy(store, "incident", range(n, n + 1), np.array([1])) for n in (7, 8, 9))
        clips.save(a)
        with full_disk():
            clips.save(b)
            clips.save(c)
            clips.remove(b.entry)
        clips.remove(a.entry)
    for place in ("run", "found"):
        assert [clip.step for clip in bs.Run(tmp_path / place).clips] == [9]
