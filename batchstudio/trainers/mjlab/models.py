"""Follows the fields of the model that mjlab keeps for each env."""

from typing import TYPE_CHECKING

import torch  # pyright: ignore[reportMissingImports]

from batchstudio.history.model.models import nominal_field
from batchstudio.history.ring.torch_library import write_count
from batchstudio.probe.recorder import Recorder

if TYPE_CHECKING:
    from mjlab.envs import ManagerBasedRlEnv  # pyright: ignore[reportMissingImports]

# A write that Warp makes on its own is not counted by PyTorch, and is found within so many steps.
_COMPARE_EVERY = 64


class ModelTracker:
    """Keeps a copy of those fields on the device, to find the envs whose values have changed.

    It compares them only after something has written to one, whether an event or the user's code.
    """

    def __init__(self, env: "ManagerBasedRlEnv", recorder: Recorder) -> None:
        self._env = env
        self._recorder = recorder
        self._known: dict[str, torch.Tensor] = {}
        self._write_counts: dict[str, int | None] = {}
        self._updates = 0
        self._fields: dict[str, torch.Tensor] = {}
        # mjlab makes its tensors on first use. Those made in inference mode count no writes.
        with recorder.faults.contained("read the envs' models"):
            self._find_fields()

    def update(self) -> None:
        """Passes on what has changed since the last call. It applies from the next row on."""
        is_due = self._updates % _COMPARE_EVERY == 0
        self._updates += 1
        if is_due or len(self._env.sim.expanded_fields) != len(self._fields):
            self._find_fields()
        counts = {name: write_count(tensor) for name, tensor in self._fields.items()}
        if is_due or counts != self._write_counts or None in counts.values():
            self._write_counts = counts
            self._compare(self._fields)

    def _find_fields(self) -> None:
        sim = self._env.sim
        self._fields = {
            name: getattr(sim.model, name).detach() for name in sorted(sim.expanded_fields)
        }

    @torch.inference_mode()
    def _compare(self, fields: dict[str, "torch.Tensor"]) -> None:
        flat = {name: tensor.flatten(1) for name, tensor in fields.items() if tensor.numel()}
        flat = {name: values for name, values in flat.items() if self._fits(name, values)}
        if not flat:
            return
        differs = [(values != self._known[name]).any(dim=1) for name, values in flat.items()]
        # This is the one wait for the device, unless there is something to fetch.
        changed = torch.stack(differs).cpu()
        envs = changed.any(dim=0).nonzero()[:, 0]
        new = {}
        for name, in_envs in zip(flat, changed, strict=True):
            if in_envs.any():
                self._known[name][envs] = values = flat[name][envs]
                new[name] = values.cpu().numpy()
        if new:
            self._recorder.set_models(new, envs.numpy())

    def _fits(self, name: str, values: "torch.Tensor") -> bool:
        """Returns whether an `MjModel` has room for a field. A new one starts out as nominal."""
        if name not in self._known:
            nominal = nominal_field(self._recorder.description.model, name)
            if nominal.size != values.shape[1]:
                self._recorder.faults.log_once(
                    f"field {name}",
                    f"batchstudio cannot keep each env's {name}, which has another size in Warp.",
                )
                return False
            self._known[name] = values.new_tensor(nominal.ravel()).repeat(len(values), 1)
        return True
