"""A trainer's own handling of SIGTERM works as without a probe, and the incident is saved."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, time
import mujoco, numpy as np
import batchstudio as bs

style, moment, folder = sys.argv[1:]

def pass_on(number, frame):
    print("handled", flush=True)
    if callable(old):
        old(number, frame)
    elif style == "resend":
        signal.signal(number, old)
        os.kill(os.getpid(), number)
    if style == "exit":
        os._exit(7)

def set_handler(now):
    global old
    if moment == now:
        old = signal.signal(signal.SIGTERM, pass_on)

set_handler("first")
xml = "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
model = mujoco.MjModel.from_xml_string(xml)
probe = bs.Probe(model, folder[-20:], incidents=folder, answer_every=50)
set_handler("after the probe")
probe.record({"qpos": np.zeros((2, 1))})
set_handler("after a row")
probe.record({"qpos": np.array([[0], [np.nan]])})
if style == "restore":
    signal.signal(signal.SIGTERM, old)
    probe.record({"qpos": np.zeros((2, 1))})
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.2)
print("went on", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("style", "moment", "status", "output"),
    [
        ("resend", "first", -15, "handled\n"),
        ("resend", "after the probe", -15, "handled\n"),
        ("resend", "after a row", -15, "handled\n"),
        ("go on", "after the probe", 0, "handled\nwent on\n"),
        ("exit", "after a row", 7, "handled\n"),
        ("restore", "after the probe", -15, ""),
    ],
)
@pytest.mark.slow
def test_the_users_handler_decides_how_the_process_ends(tmp_path, style, moment, status, output):
    command = [sys.executable, "-c", SCRIPT, style, moment, tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert (done.returncode, done.stdout) == (status, output)
    assert len(list(tmp_path.iterdir())) == 1
