"""Drives a policy in its task, to evaluate it or to run a recorded moment again.

`driver` says what a task must offer for that. `trials` fills its batch, `conditions` and `limits`
find where the policy breaks, `evaluating` puts the parts together, and `report` is the result.
`rerun` repeats a clip. Only `jax_driver` imports a framework.
"""
