"""Measures the ring's bytes on the device, against the size of the channels themselves."""

from batchstudio.bench.figure import Figure
from batchstudio.bench.subject import Subject


def measure(subject: Subject) -> list[Figure]:
    sim = subject.sim
    batch, history = sim.batch, sim.history
    store = batch.store
    row_bytes = sum(value.nbytes for value in history.frame(0).channels.values())
    channel_bytes = row_bytes * store.capacity * history.num_envs

    before = {name: block.unsafe_buffer_pointer() for name, block in store.blocks.items()}
    sim.step(2)
    sim.wait()
    sizes = {name: block.on_device_size_in_bytes() for name, block in store.blocks.items()}
    moved = [n for n, block in store.blocks.items() if block.unsafe_buffer_pointer() != before[n]]
    # If a step copied the ring, a block would move, or the copy would be in its scratch memory.
    stepping = batch.scratch_bytes + sum(sizes[name] for name in moved)

    def figure(key: str, what: str, size: int, at_most: float | None = None) -> Figure:
        return Figure(
            key, f"{what} / the channels' own size", size, channel_bytes, "bytes", at_most=at_most
        )

    return [
        figure("bytes_held", "held for channels", sum(sizes.values()), 1.1),
        figure("bytes_stepping", "added while stepping, physics included", stepping),
        figure("bytes_resuming", "added for resuming", batch.resume_bytes),
    ]
