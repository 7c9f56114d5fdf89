"""Uses the real window at random for a long time. `make soak` runs it on a virtual screen.

Memory, threads, open files and the count of compiles must level off, and nothing may fail.
"""

import argparse
import ctypes
import gc
import logging
import os
import random
import sys
import tempfile
import time

import numpy as np
import psutil
from mujoco.studio import messages, plugin

import batchstudio as bs
from batchstudio.viewer.ui import inputs, window
from batchstudio.viewer.ui.window import Window
from tests.support import compiles

# How much more of each the last third of the run may have than the middle third.
SLACK = {"MiB": 60, "threads": 4, "files": 4, "compiles": 2}


class Monkey(plugin.ViewerPlugin):
    def __init__(self, seconds, compiled):
        self.seconds, self.compiled, self.samples = seconds, compiled, []
        self.random, self.began, self.acted, self.actions = random.Random(0), None, 0, 0

    @messages.handler
    def on_update(self, _: messages.UpdateEvent):
        now = time.monotonic()
        self.began = self.began or now
        if now - self.began > len(self.samples) * self.seconds / 30:
            self.sample()
        if now - self.began > self.seconds:
            self.viewer.dispatch(messages.ExitEvent())
        (window,) = (each for each in self.viewer.plugins.plugins if isinstance(each, Window))
        if window._parts and window._parts.controls.grid.nsim and now - self.acted > 0.15:
            self.acted, self.actions = now, self.actions + 1
            self.act(window._parts.controls, window._parts.panels)

    def sample(self):
        gc.collect()
        # Each thread's heap keeps what it has freed, which is no leak.
        ctypes.CDLL(None).malloc_trim(0)
        process = psutil.Process()
        self.samples.append(
            [
                process.memory_info().rss >> 20,
                process.num_threads(),
                process.num_fds(),
                len(self.compiled),
            ]
        )
        print(
            f"{self.actions:6} actions", dict(zip(SLACK, self.samples[-1], strict=True)), flush=True
        )

    def act(self, controls, own):
        pick, debug = self.random.choice, own["batchstudio.debug"]

        def press():
            if (key := pick(inputs._KEYS)).applies(controls):
                key.action(controls)

        def branch():
            debug.form.settings.num_envs, debug.form.settings.use_others_values = (
                pick([1, 16]),
                pick([False, True]),
            )
            controls.go_back() if controls.report.can_go_back else debug.form.submit(
                debug.causes.in_model
            )

        def front():
            hosted = self.viewer.hosted_gui(pick(list(window.PANELS)))
            hosted.open = True
            self.viewer.imgui.SetWindowFocus(hosted.name)

        def stop_when():
            text = pick(["ends early", "reward < 0.01"])
            (controls.breakpoints.remove if controls.breakpoints.set else controls.breakpoints.add)(
                text
            )

        weights = {
            press: 30,
            lambda: controls.select(self.random.randrange(controls.num_envs)): 10,
            lambda: controls.jump(
                self.random.randrange(controls.num_envs), pick(controls.report.steps)
            ): 5,
            lambda: controls.seek(pick(controls.report.steps)): 8,
            lambda: controls.show(min(pick([1, 4, 9, 16]), controls.num_envs)): 2,
            lambda: controls.switch_overlay(pick(bs.overlays.names())): 3,
            lambda: own["batchstudio.batch"].heat_map.fill(pick(["worst", "best", "random"])): 2,
            controls.resume_here: 12,
            debug.cross_check: 1,
            front: 4,
            stop_when: 2,
            branch: 2,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()
        controls.workspace.question.answer(agrees=self.random.random() < 0.8)


class Failures(logging.Handler):
    records = ()

    def emit(self, record):
        self.records += (record,)
        print(self.format(record), file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--env", default="quadruped")
    options, failures = parser.parse_args(), Failures(logging.ERROR)
    logging.getLogger().addHandler(failures)
    sim = bs.Simulation(options.env, num_envs=16, randomize=options.env == "quadruped")
    with (
        tempfile.TemporaryDirectory() as os.environ["XDG_CONFIG_HOME"],
        compiles.counted() as compiled,
    ):
        bs.view(sim, viewer="lite", plugins=[monkey := Monkey(60 * options.minutes, compiled)])
    _, middle, last = (np.median(third, axis=0) for third in np.array_split(monkey.samples, 3))
    grown = {
        name: more
        for name, more in zip(SLACK, (last - middle).tolist(), strict=True)
        if more > SLACK[name]
    }
    if grown or failures.records or len(monkey.samples) < 30:
        print("The last compiles:", *compiled[-10:], sep="\n  ")
        sys.exit(f"The soak failed. Still growing: {grown}. Errors: {len(failures.records)}.")
    print("All has levelled off.")
