"""Trains with Stable-Baselines3, and knows nothing of batchstudio: `python sb3_trainer.py FOLDER`.

It prints a digest of the weights and of every `info`, and the learner's own statistics.
"""

import hashlib
import json
import pathlib
import sys
import time

import gymnasium as gym
from gymnasium_envs import hopper, save_seen
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import callbacks, evaluation, vec_env


class Witness(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.digest, self.kls = hashlib.sha256(), []

    def _on_step(self):
        infos = [{k: v for k, v in info.items() if k != "episode"} for info in self.locals["infos"]]
        self.digest.update(repr(infos).encode())
        return True

    def _on_rollout_start(self):
        if "train/approx_kl" in self.logger.name_to_value:
            self.kls.append(float(self.logger.name_to_value["train/approx_kl"]))

    def _on_training_end(self):
        self._on_rollout_start()
        for weights in self.model.policy.parameters():
            self.digest.update(weights.detach().numpy().tobytes())


def main(folder, start_method):
    envs = vec_env.VecNormalize(vec_env.SubprocVecEnv([hopper] * 2, start_method))
    other = vec_env.VecNormalize(vec_env.DummyVecEnv([hopper]))
    ppo, witness = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0), Witness()
    evaluation.evaluate_policy(ppo, other, 1, warn=False)
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0).learn(64)
    saving = callbacks.CheckpointCallback(50, folder / "models")
    evaluating = callbacks.EvalCallback(other, n_eval_episodes=1, eval_freq=40, warn=False)
    ppo.learn(2 * 192, [saving, evaluating, witness])
    save_seen(folder / "seen", envs.get_attr("seen"))
    evaluation.evaluate_policy(ppo, envs, 2, warn=False)
    print("trained", flush=True)
    while (folder / "wait").exists():
        time.sleep(0.05)
    sac = SAC("MlpPolicy", gym.make("Reacher-v5"), learning_starts=40, batch_size=8, seed=0)
    sac.learn(64, witness)
    print(json.dumps({"digest": witness.digest.hexdigest(), "kls": witness.kls}))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2])
