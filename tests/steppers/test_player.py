"""Pacing, on a clock and a device that the test controls."""

import math
import types

import pytest

from batchstudio.steppers.player import Player, Stepper


class Rig:
    """Stands in for the clock, the store and the batch. A step takes the device `cost` seconds."""

    fixed = False
    origin = types.SimpleNamespace(dt=0.01)

    def __init__(self, cost=1e-4):
        self.now, self.cost, self.busy_until, self.steps = 0.0, cost, 0.0, range(1)
        self.player = Player(self, self, lambda: self.now)
        self.player.tick()

    def step(self, count):
        self.steps = range(
            max(self.steps.start, self.steps.stop + count - 300), self.steps.stop + count
        )
        self.busy_until = end = max(self.busy_until, self.now) + count * self.cost
        return types.SimpleNamespace(ready=lambda: self.now >= end)

    def refresh(self):
        pass

    def rewind(self, step):
        self.steps = range(self.steps.start, step + 1)

    def run(self, seconds, host_seconds=0.002):
        for _ in range(round(seconds / host_seconds)):
            self.now += host_seconds
            self.player.tick()


@pytest.mark.parametrize("speed", [0.1, 1.0, 4.0])
def test_it_keeps_to_the_wall_clock(speed):
    rig = Rig()
    rig.player.speed = speed
    rig.run(5)
    assert rig.player.cursor == rig.steps[-1] == pytest.approx(500 * speed, abs=4)
    assert rig.player.steps_per_second == pytest.approx(100 * speed, rel=0.03)


def test_the_windows_loop_makes_one_pass_for_each_row(monkeypatch):
    rig = Rig()
    stepper = Stepper(rig.player)
    monkeypatch.setattr(stepper, "_report", lambda: None)
    monkeypatch.setattr("time.sleep", lambda seconds: setattr(rig, "now", rig.now + seconds))
    cursors = []
    for _ in range(50):
        stepper._on_step(None)
        cursors.append(rig.player.cursor)
    assert cursors == [*range(1, 51)] and rig.now == pytest.approx(0.5)


def test_at_full_speed_the_device_is_never_idle_nor_far_ahead():
    rig = Rig()
    rig.player.speed = math.inf
    rig.run(3)
    assert rig.steps[-1] * rig.cost > 0.97 * 3
    assert rig.busy_until - rig.now < 0.08


@pytest.mark.parametrize("host_seconds", [0.002, 0.005, 0.01, 0.02])
@pytest.mark.parametrize("cost", [1e-4, 2e-3, 0.025, 0.2])
def test_the_device_stays_busy_however_long_the_host_takes_for_a_tick(cost, host_seconds):
    rig = Rig(cost)
    rig.player.speed = math.inf
    rig.run(10, host_seconds)
    ahead = max(rig.busy_until - rig.now, 0)
    assert rig.steps[-1] * cost - ahead > 0.97 * 10
    assert ahead < cost + 0.3


def test_a_slow_device_is_given_one_step_at_a_time():
    rig = Rig(cost=0.5)
    rig.run(4.8)
    assert rig.steps[-1] == 10
    assert rig.player.steps_per_second == pytest.approx(2, rel=0.02)


def test_a_stall_is_not_made_up_for():
    rig = Rig()
    rig.now += 60
    rig.run(1)
    assert 100 <= rig.steps[-1] <= 130


def test_play_from_the_past_replays_and_then_steps_on():
    rig = Rig()
    rig.run(2)
    held = rig.steps
    rig.player.seek(100)
    rig.run(1)
    assert (rig.player.cursor, rig.steps) == (100, held)
    rig.player.play()
    rig.run(0.5)
    assert (rig.player.cursor, rig.steps) == (150, held)
    rig.run(1)
    assert rig.player.cursor == rig.steps[-1] == pytest.approx(250, abs=2)


def test_only_resuming_drops_rows():
    rig = Rig()
    rig.run(2)
    rig.player.seek(-50)
    rig.player.step_once()
    assert (rig.player.cursor, rig.steps[-1]) == (1, 200)
    rig.player.resume_here()
    assert rig.steps == range(2)
    rig.player.step_once()
    rig.run(1)
    assert (rig.player.cursor, rig.steps, rig.player.paused) == (2, range(3), True)


def test_a_complete_history_plays_from_its_start_and_stops_at_its_end():
    rig = Rig()
    rig.fixed, rig.steps = True, range(40, 60)
    rig.player = Player(rig, None, lambda: rig.now)
    assert rig.player.cursor == 40
    rig.run(1)
    assert (rig.player.cursor, rig.player.paused) == (59, True)
    rig.player.play()
    assert rig.player.cursor == 40
