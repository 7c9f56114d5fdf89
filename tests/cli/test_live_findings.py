"""`batchstudio run` says what is wrong while its command trains, and sums up at the end."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from batchstudio.cli.live_findings import LiveFindings, Outcome
from tests.support.running import ROOT, until
from tests.trainers.test_adapter import FILES, package, run_the_command  # noqa: F401

pytestmark = pytest.mark.slow

LIGHT = ROOT / ".venv" / "probe-3.3" / "bin"
# It trains until the file `stop` exists, and never ends its own line.
TRAINER = """
import os, pathlib, sys, time
import batchstudio as bs
from tests.support import logged
table, stop = logged.rows(200), pathlib.Path(sys.argv[1], "stop")
probe = bs.Probe(logged.MODEL, history=1.0, dt=logged.DT)
logged.record(probe, table)
if "nan" in sys.argv:
    table["reward"][60, 9] = float("nan")
    logged.record(probe, table)
    table = logged.rows(200)
print("an open line", end="", flush=True)
while not stop.exists():
    logged.record(probe, {name: each[:40] for name, each in table.items()})
    time.sleep(0.2)
print("trained")
sys.exit(3)
"""
CHECKS = """
import os, pathlib, time
import batchstudio as bs
print("loading")

@bs.check(clips="newest", every_env=True)
def mine(history):
    pathlib.Path(__file__).with_name(f"examined-{{os.getpid()}}").touch()
    {}
    values = {{"nice": os.nice(0), "gpu": os.environ["CUDA_VISIBLE_DEVICES"] or "no GPU"}}
    yield bs.Finding("mine", "warning", f"Mine, up to {{history.steps[-1]}}.", values=values)
"""


def started(folder, *options, check="pass", words=(), **more):
    """Starts `TRAINER` under `run`, in the light install."""
    (checks := folder / "checks.py").write_text(CHECKS.format(check))
    log = [] if "--no-log" in options else ["--log", folder / "log", "--log-every=200"]
    run = [LIGHT / "batchstudio", "run", "--checks", checks, *log, *options, "--"]
    return Job(folder, [*run, LIGHT / "python", "-c", TRAINER, folder, *words], **more)


class Job:
    """A command in a session of its own, with its output in files."""

    def __init__(self, folder, command, name="job", **environment):
        self.folder, self._out, self._errors = folder, folder / f"{name}.out", folder / name
        paths = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
        with self._out.open("w") as out, self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                ["env", "--default-signal=INT", *command],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": paths} | environment,
                stdout=out,
                stderr=errors,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.text)

    @property
    def text(self):
        return self._errors.read_text()

    def wait_for(self, words, seconds=120):
        until(lambda: words in self.text or self.process.poll() is not None, words, seconds)
        assert words in self.text

    def examiner(self):
        path = until(lambda: next(self.folder.glob("examined-*"), None), "an examination")
        return psutil.Process(int(path.name.removeprefix("examined-")))

    def stop(self):
        (self.folder / "stop").touch()
        status = self.process.wait()
        return self._out.read_text(), status


@pytest.mark.parametrize("options", [[], ["--no-log"]], ids=["log", "no log"])
def test_a_warning_comes_once_while_it_trains_and_again_in_the_summary(tmp_path, options):
    with started(tmp_path, "--json", *options) as job:
        job.wait_for("an open line\nbatchstudio: warning (mine): Mine, up to")
        (tmp_path / f"examined-{job.examiner().pid}").unlink()
        job.examiner()
        out, status = job.stop()
    live, summary = job.text.split("batchstudio: summary of")
    assert live.count("Mine, up to") == 1 and "trained" in live and "1. mine (warning)" in summary
    assert "paused" not in live and ("\ntrend " in summary) == (not options)
    found = json.loads(out)
    assert status == found["status"] == 3 and bool(found["shortfall"]) == bool(options)
    values = found["findings"][0]["values"]
    assert (values["nice"], values["gpu"]) == (min(os.nice(0) + 10, 19), "no GPU")


def test_an_incident_is_announced_once_and_ctrl_c_still_gives_a_summary(tmp_path):
    with started(tmp_path, words=["nan"]) as job:
        job.wait_for("turned unhealthy")
        (tmp_path / f"examined-{job.examiner().pid}").unlink()
        job.examiner()
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.process.wait() == -signal.SIGINT
    live, summary = job.text.split("batchstudio: summary of")
    assert "not_finite" not in live and job.text.count("turned unhealthy") == 1
    assert "1. not_finite: env 9, step 260 (fault)" in summary and "\npaid for " in summary


def test_a_check_that_crashes_leaves_training_alone(tmp_path):
    with started(tmp_path, check="os.kill(os.getpid(), 9)") as job:
        job.wait_for("an examination failed. Training goes on.")
        assert job.stop() == ("loading\nan open linetrained\n", 3)
    assert "Nothing was examined. The last examination did not finish. It crashed" in job.text


@pytest.mark.parametrize("options", [[], ["--no-log"]], ids=["log", "no log"])
def test_a_check_that_hangs_holds_up_neither_training_nor_a_signal(tmp_path, options):
    with started(tmp_path, *options, check="time.sleep(3600)") as job:
        examiner = job.examiner()
        (tmp_path / "stop").touch()
        until(lambda: len(psutil.Process(job.process.pid).children()) == 1, "the trainer's end")
        job.process.terminate()
        assert job.process.wait() == 3 and not examiner.is_running()
    assert "The last examination did not finish." in job.text
    assert ("\ntrend " in job.text) == (not options)


def test_the_examiner_does_not_outlive_a_run_that_is_killed(tmp_path):
    with started(tmp_path, check="time.sleep(3600)") as job:
        examiner = job.examiner()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return examiner.status() == psutil.STATUS_ZOMBIE
        return True

    until(has_ended, "the examiner's end")


def test_of_ranks_with_a_run_each_only_the_first_speaks(tmp_path):
    first, second = (started(tmp_path, name=rank, RANK=rank, WORLD_SIZE="2") for rank in "01")
    with first, second:
        first.wait_for("warning (mine)")
        assert first.stop()[1] == second.stop()[1] == 3
    assert "summary of" in first.text
    assert not any(words in second.text for words in ("Mine", "summary", "replay"))


def test_each_dip_is_printed_once_although_its_start_moves():
    printed = []
    live = LiveFindings([], {}, printed.append)
    for last, starts in [(2999, [500, 2500]), (3999, [500, 2480]), (5999, [500, 2480, 4100])]:
        dip = {"kind": "dip", "key": "dip", "severity": "warning", "env": None, "text": "Down."}
        dips = [dip | {"step": step} for step in starts]
        live._print_new(Outcome("trainer", "log", findings=dips, steps=(2000, last)))
    assert printed == [f"warning (dip, step {step}): Down." for step in (2500, 4100)]


def test_a_healthy_run_says_what_was_examined_and_a_failing_hook_is_reported(package):  # noqa: F811
    broken = 'self.after(self.env, "advance", lambda *_: 1 / 0)\n        self.after(self.env, "re'
    adapter = FILES["swing_adapter.py"].replace('self.after(self.env, "re', broken)
    (package / "swing_adapter.py").write_text(adapter)
    _, summary = run_the_command(package).stderr.split("batchstudio: summary of")
    assert "No fault or warning in 2 clips and" in summary
    assert "failed at least 128 times to follow SwingEnvs.advance. ZeroDivisionError" in summary


def test_nobody_trains_mjlabs_cartpole_overnight_on_episodes_of_one_step(tmp_path):
    programs = ROOT / ".venv" / "probe-3.11" / "bin"
    train = [programs / "python", "-m", "mjlab.scripts.train", "Mjlab-Cartpole-Balance"]
    train += ["--env.episode-length-s=0.05", "--env.scene.num-envs=32", "--gpu-ids=None"]
    train += ["--agent.logger=tensorboard", "--agent.max-iterations=1000000"]
    command = [programs / "batchstudio", "run", "--", *train]
    with Job(tmp_path, command) as job:
        job.wait_for("batchstudio: fault (termination", seconds=600)
        os.killpg(job.process.pid, signal.SIGINT)
        job.process.wait()
    assert "1. termination" in job.text.split("batchstudio: summary of")[1]
