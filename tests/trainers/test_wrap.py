"""Which of the envs that one `wrap_env_fn` wraps are recorded. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest

import batchstudio as bs
from tests.support.trainers import pole

pytestmark = pytest.mark.slow


class ResetIsOver(Exception):
    pass


def test_only_training_envs_are_recorded_however_often_the_wrapper_is_used(caplog):
    from brax.training import acting
    from brax.training.agents.ppo import train
    from mujoco_playground import wrapper

    env, has_tape = pole(), []
    with bs.Probe(env.mj_model, "wrapped") as probe:
        recording_wrap = probe.wrap(wrapper.wrap_for_brax_training)

        def wrap(*arguments, **options):
            """Notes whether the envs get a tape when they are reset, and ends the caller there."""
            wrapped = recording_wrap(*arguments, **options)
            reset = wrapped.reset

            def noting_reset(keys):
                has_tape.append("batchstudio_tape" in reset(keys).info)
                raise ResetIsOver

            wrapped.reset = noting_reset
            return wrapped

        def training(envs=8):
            with pytest.raises(ResetIsOver):
                train.train(
                    env, 99, wrap_env_fn=wrap, episode_length=9, num_envs=envs, batch_size=envs
                )

        def evaluation():
            policy = lambda _: lambda obs, key: (jnp.zeros((8, 1)), {})  # noqa: E731
            with pytest.raises(ResetIsOver):
                evaluator = acting.Evaluator(wrap(env), policy, 8, 9, 1, jax.random.PRNGKey(0))
                evaluator.run_evaluation(None, {})

        def by_hand():
            with pytest.raises(ResetIsOver):
                jax.eval_shape(wrap(env).reset, jnp.zeros((8, 2), jnp.uint32))

        wrap(env)
        for use in (evaluation, training, training, evaluation, by_hand, training):
            use()
        training(envs=16)
    assert has_tape == [False, True, True, False, False, True, False]
    assert "leaves out this batch of 16" in caplog.text
