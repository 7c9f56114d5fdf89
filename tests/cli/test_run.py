"""`batchstudio run` as the parent of a command, and around Brax and Playground."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import batchstudio as bs
from batchstudio import cli
from tests.support.running import ROOT, WITHOUT_WARP

RUN = [sys.executable, "-m", "batchstudio", "run"]
COUNT_SIGNALS = """
import signal, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
print(*got)
raise SystemExit(7)
"""


def run(*words, **environment):
    return subprocess.run(
        [*RUN, *map(str, words)],
        cwd=ROOT,
        env=os.environ | WITHOUT_WARP | environment,
        capture_output=True,
        text=True,
    )


def test_the_command_gets_its_own_words_and_environment_and_gives_its_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    program = (
        "import json, os, sitecustomize, sys; "
        "print(json.dumps([sys.argv[1:], sitecustomize.MARK, sorted(os.environ), sorted(sys.modules)]));"
        "sys.exit(3)"
    )
    words = ["--num_envs", "--", "--name=a b", "--help"]
    options = ["--when=done", "--incidents", tmp_path]
    done = run(*options, "--", sys.executable, "-c", program, *words, PYTHONPATH=str(tmp_path))
    got, mark, variables, modules = json.loads(done.stdout)
    assert (got, mark, done.returncode) == (words, "theirs", 3)
    assert set(variables) - {*os.environ, *WITHOUT_WARP, "LC_CTYPE"} == {"BATCHSTUDIO_RUN"}
    assert not {"batchstudio", "mujoco", "numpy"} & set(modules)
    assert "the command made no env that batchstudio knows" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_a_signal_ends_ends_run_in_the_same_way(number):
    assert run("sh", "-c", f"kill -{int(number)} $$").returncode == -number


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT)],
)
def test_a_signal_arrives_once_whether_it_was_for_run_or_for_its_group(send, number):
    command = ["env", "--default-signal=INT", *RUN, sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, number)
        assert process.stdout.read().split() == [str(int(number))]
    assert process.returncode == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give a training command after --"),
        ("-- no-such-trainer", "Cannot run 'no-such-trainer'.*environment active"),
        ("-- train.py", "Put python before it"),
        ("--no-log --when done -- true", "Give --incidents a folder, or leave out --no-log"),
        ("--incidents x --when reward< -- true", "Expected a number"),
        ("--incidents README.md -- true", "is a file"),
        ("--history -1 -- true", "--history must be"),
        ("--nmae x -- true", "Did you mean '--name'"),
        (f"--name {'x' * 73} -- true", "1 to 72 letters"),
    ],
)
def test_a_mistake_is_refused_before_the_command_starts(words, message, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert cli.main(["run", *words.split()]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_python_without_the_probe_trains_on_and_is_told_what_to_install(tmp_path):
    (folder := tmp_path / "mjlab" / "envs").mkdir(parents=True)
    (folder / "manager_based_rl_env.py").write_text("class ManagerBasedRlEnv: ...")
    program = (
        f"import sys; sys.path[0] = {str(tmp_path)!r}; sys.modules['batchstudio'] = None; "
        "import mjlab.envs.manager_based_rl_env; print('trained')"
    )
    done = run(sys.executable, "-c", program)
    assert (done.stdout, done.returncode) == ("trained\n", 0)
    assert re.search("not recorded.*Install or upgrade batchstudio-probe", done.stderr)


@pytest.fixture(scope="module")
def jax_trainers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    options = ["--name=auto", "--no-log", "--when=episode_step == 4", "--incidents", folder]
    done = run(*options, sys.executable, "-m", "tests.support.unchanged_trainers", folder)
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "task"),
    [("ppo", "Pole"), ("sac", "Pole"), ("own_env", "Stick"), ("rsl_rl", "Pole")],
)
def test_an_unchanged_jax_trainer_is_recorded_beneath_its_auto_reset(jax_trainers, trainer, task):
    folder, done = jax_trainers
    incidents = [bs.open(path) for path in sorted((folder / trainer).iterdir())]
    assert len(incidents) == 4 and done.stderr.count("batchstudio attach auto\n") == 4
    masses = set()
    for history in incidents:
        frame = history.frame(history.env_ids[0])
        assert (history.store.origin.task, frame.channels["truncated"]) == (task, True)
        assert history.store.origin.tags.get("train_step") == (None if trainer == "rsl_rl" else 16)
        assert history.setup.settings.get("agent.num_envs") == (None if trainer == "rsl_rl" else 4)
        assert history.channels["obs"] == (1 if trainer == "own_env" else 2,)
        assert frame.data.time == pytest.approx(4 * history.dt)
        assert frame.model.dof_damping[0] == (0.5 if trainer == "own_env" else 0)
        masses.add(frame.model.body_mass[1])
    assert len(masses) == 4


@pytest.mark.slow
def test_playgrounds_rsl_rl_wrapper_returns_the_same_bits_and_a_foreign_env_trains_on(jax_trainers):
    _, done = jax_trainers
    assert "rsl_rl same True" in done.stdout and "foreign trained" in done.stdout
    assert "an env was not recorded. Fast is neither a Playground task" in done.stderr
