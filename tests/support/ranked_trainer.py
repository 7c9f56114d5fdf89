"""One rank of a PyTorch job on gloo, with a mock device that behaves as a GPU does under NCCL.

A collective is only queued. Any wait for the device then waits for it too, and the job aborts if a
collective is not joined in time. The arguments are the name, the folder, and the steps of a rollout.
"""

import datetime
import os
import pathlib
import sys
import threading
import time

import mujoco
import torch
from torch import distributed

import batchstudio as bs

MODEL = '<mujoco><worldbody><body><joint/><geom size="1"/></body></worldbody></mujoco>'
ENVS = 3


class MockDevice:
    """Makes each copy to the host wait for the queued collective, and notes the unsafe ones."""

    def __init__(self):
        self.queued = None
        self.is_in_record = False
        self.unsafe_reads = 0
        to_host = torch.Tensor.cpu

        def cpu(tensor):
            is_viewer = threading.current_thread() is not threading.main_thread()
            is_pending = self.queued is not None and not self.queued.is_completed()
            self.unsafe_reads += is_viewer and (is_pending or not self.is_in_record)
            self.wait()
            return to_host(tensor)

        torch.Tensor.cpu = cpu

    def wait(self):
        if (queued := self.queued) is not None:
            queued.wait()


def train(name, folder, rollout):
    rank = int(os.environ["RANK"])
    distributed.init_process_group(
        "gloo",
        f"file://{folder}/group",
        datetime.timedelta(seconds=60),
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=rank,
    )
    device, step, must_stop = MockDevice(), 0, torch.zeros(1)
    with bs.Probe(mujoco.MjModel.from_xml_string(MODEL), name, 20.0, 0.1) as probe:
        while not must_stop:
            for _ in range(rollout):
                # The second rank is slower, so the first is mostly waiting in a collective.
                time.sleep(0.01 * rank)
                device.is_in_record = True
                probe.record(
                    {"qpos": torch.full((ENVS, 1), float(step))}, rank=torch.full((ENVS,), rank)
                )
                device.is_in_record = False
                step += 1
            must_stop[0] = (folder / "stop").exists()
            device.queued = distributed.all_reduce(must_stop, async_op=True)
            device.wait()
    print(f"finished with {device.unsafe_reads} unsafe reads")


if __name__ == "__main__":
    train(sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3]))
