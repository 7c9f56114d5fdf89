"""Records a deployment script, which steps C MuJoCo and calls a policy, for `run --record`.

A script has no env to hook, so each library that it uses has an adapter, which is named in the
entry points of the group `batchstudio.deployments`. The adapters write all that they see to a
journal. `run` makes the recording from it once the script has ended, in whatever way.

In the script's process:
    script: Follows the calls of networks, and loads the adapters.
    mujoco_steps, onnx_calls, torch_calls: The adapters.

In both processes:
    journal: The file between the two.

In the process of `run`:
    choosing: Decides which network is the policy, and which `MjData` is the robot.
    rows: Makes the recording.
"""
