"""Finds a robot that fell, and shows the last two seconds before it did."""

import numpy as np

import batchstudio as bs

sim = bs.Simulation("quadruped", num_envs=32, history=5.0)
sim.step(250)
history = sim.history

fall = next(episode for episode in history.episodes() if not episode.truncated)
steps = fall.steps[-100:]
shoves = np.linalg.norm(history.read("qfrc_applied", fall.env, steps)[:, 0], axis=-1)
print(f"Env {fall.env} fell at step {steps[-1]}.")
print(f"Its hardest shove was {shoves.max():.0f} N, at step {steps[shoves.argmax()]}.")

bs.view(history.snapshot(envs=[fall.env], steps=steps))
