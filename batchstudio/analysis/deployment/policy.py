"""Runs training's ONNX file on the deployment's observations, and compares the actions."""

import copy
import functools
import importlib.util
import math
import pathlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis.checks.registry import FAULT, WARNING, Finding, not_examined
from batchstudio.analysis.deployment.pair import Pair, mismatch
from batchstudio.analysis.meaning import observations, quantities
from batchstudio.analysis.meaning.excerpt import Excerpt
from batchstudio.analysis.measures import reading
from batchstudio.base import validation
from batchstudio.history.schema import labels, signals

if TYPE_CHECKING:
    import onnx

_MAX_ROWS, _MAX_FILES, _MAX_BYTES = 48, 32, 1 << 30
# Half precision and TF32 stay within the first. A log's numbers are rounded.
_SAME, _SAME_IN_A_LOG = 0.01, 0.05
_PASSING = "Identity", "Cast", "Flatten", "Reshape"

_Arrays = Mapping[str, np.ndarray]


class Normaliser(NamedTuple):
    """Turns a flat observation into `(obs - mean) / std`."""

    mean: np.ndarray
    std: np.ndarray


class _CannotRun(Exception):
    """Says why the policy is not examined."""


def findings(pair: Pair, policy: pathlib.Path | None = None) -> Iterator[Finding]:
    """Yields how the deployed network differs from training's, or from the file `policy`."""
    try:
        yield from _trial(pair, policy).findings()
    except _CannotRun as reason:
        yield not_examined(f"Whether the policy is the trained one was not examined: {reason}")


def is_at_hand(pair: Pair, policy: pathlib.Path | None) -> bool:
    """Returns whether training's network is known, and so its normaliser."""
    return policy is not None or bool(_files_of_training(pair))


def applied_by_script(pair: Pair, policy: pathlib.Path | None = None) -> dict[str, Normaliser]:
    """Returns training's normaliser for each channel that the script has normalised by itself.

    `obs * std + mean` is then comparable with training's observation.
    """
    try:
        trial = _trial(pair, policy)
    except _CannotRun:
        return {}
    normalisers = trial.network.normalisers if trial.is_normalised else {}
    return {trial.channels[name]: each for name, each in normalisers.items()}


def _trial(pair: Pair, policy: pathlib.Path | None) -> "_Trial":
    if policy is not None:
        validation.check_file("The policy", policy)
    if not (files := [policy] if policy else _files_of_training(pair)):
        raise _CannotRun("training's rows name no ONNX file that is here. Give one with --policy.")
    if importlib.util.find_spec("onnx") is None:
        raise _CannotRun("the package onnx is not installed.")
    try:
        network = _Network(files[0])
    except errors.Error as error:
        if policy is not None:
            raise
        raise _CannotRun(str(error)) from error
    return _Trial(pair, network, files[1:_MAX_FILES])


def _files_of_training(pair: Pair) -> list[pathlib.Path]:
    """Returns the trained policy, and then the earlier exports beside a trainer's checkpoint."""
    for clip in pair.clips:
        origin = clip.store.origin
        # Only a simulation in this process has its task.
        live = getattr(getattr(getattr(origin, "live_task", None), "policy", None), "path", None)
        if not isinstance(named := live or origin.tags.get("checkpoint"), str | pathlib.Path):
            continue
        path = pathlib.Path(named)
        try:
            if path.suffix.lower() == ".onnx":
                return [path] if path.is_file() else []
            # mjlab exports beside its checkpoints, and Isaac Lab into a folder there.
            found = [*path.parent.glob("*.onnx"), *path.parent.glob("exported/*.onnx")]
            found = [each for each in found if each.is_file() and path.suffix == ".pt"]
            return sorted(found, key=lambda each: (each.stat().st_mtime_ns, each), reverse=True)
        except (OSError, ValueError):
            return []
    return []


class _Network:
    """An ONNX file that is run on one row at a time.

    Attributes:
        obs: The shape of each input that the action needs, other than the memory.
        memory: The output that each input of the memory takes at the next call.
        normalisers: That of each input which the graph begins by normalising.
    """

    def __init__(self, path: pathlib.Path) -> None:
        import onnx
        from onnx.reference import ReferenceEvaluator

        if path.stat().st_size > _MAX_BYTES:
            raise errors.Error(f"{path} is larger than 1 GiB, which is too large for a policy.")
        try:
            # It refuses external data that is outside the file's folder.
            model = onnx.load(path, format="protobuf")
            self._whole = ReferenceEvaluator(model)
            graph = model.graph
            outputs = {each.name: _shape(each) for each in graph.output}
            self._action = next(
                (name for name in outputs if "action" in name), graph.output[0].name
            )
        except Exception as error:
            raise errors.Error(
                f"{path} is cut off, is not an ONNX file, or lacks the file of weights beside it. "
                f"{errors.describe(error)}"
            ) from error
        stored = {each.name for each in graph.initializer}
        inputs = [each for each in graph.input if each.name not in stored]
        self.path, self.memory = path, {}
        self._zeros = {
            each.name: np.zeros(
                _shape(each), onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            )
            for each in inputs
        }
        needed = _needed(graph, self._action)
        del outputs[self._action]
        for at, (name, zeros) in enumerate(self._zeros.items()):
            alike = [out for out, shape in outputs.items() if at and shape == zeros.shape]
            named = [out for out in outputs if out == f"{name.removesuffix('_in')}_out"]
            for out in (named or alike)[:1] if name in needed else ():
                self.memory[name] = out
                del outputs[out]
        self.obs = {n: z.shape for n, z in self._zeros.items() if n in needed - set(self.memory)}
        bare = copy.deepcopy(model)
        found = {name: self._take_normaliser(bare.graph, name) for name in self.obs}
        self.normalisers = {name: each for name, each in found.items() if each}
        self._bare = ReferenceEvaluator(bare)

    def _take_normaliser(self, graph: "onnx.GraphProto", name: str) -> Normaliser | None:
        """Takes a leading Sub and the Div or Mul after it out of a graph, and returns them."""
        chain, value = [], name
        while len(users := [node for node in graph.node if value in node.input[:1]]) == 1:
            value = users[0].output[0]
            chain += [users[0]] * (users[0].op_type not in _PASSING)
            if len(chain) == 2:
                break
        if [node.op_type for node in chain] not in (["Sub", "Div"], ["Sub", "Mul"]):
            return None
        names = [node.input[1] for node in chain]
        if any(_needed(graph, each) & set(self._zeros) for each in names):
            return None
        size = math.prod(self.obs[name])
        mean, factor = (np.resize(each, size) for each in self._run(names, self._zeros))
        std = factor if chain[1].op_type == "Div" else 1 / np.maximum(factor, 1e-30)
        for node in chain:
            node.op_type = "Identity"
            del node.input[1:]
        return Normaliser(mean.astype(float), std.astype(float))

    def _run(self, names: list[str], feeds: _Arrays, is_bare: bool = False) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                found = (self._bare if is_bare else self._whole).run(names, dict(feeds))
        except Exception as error:
            raise _CannotRun(f"{self.path} cannot be run. {errors.describe(error)}") from error
        return [np.asarray(each) for each in found]

    def actions(self, obs: _Arrays, forgets: np.ndarray, is_bare: bool = False) -> np.ndarray:
        """Returns `[rows, actions]`. The memory is zeros in the rows that `forgets` marks."""
        feeds, found = dict(self._zeros), []
        for row, is_new in enumerate(forgets):
            feeds = dict(self._zeros) if is_new else feeds
            for name, shape in self.obs.items():
                feeds[name] = obs[name][row].reshape(shape).astype(feeds[name].dtype)
            action, *memory = self._run([self._action, *self.memory.values()], feeds, is_bare)
            feeds |= dict(zip(self.memory, memory, strict=True))
            found.append(action.ravel())
        return np.array(found, float)


def _shape(value: "onnx.ValueInfoProto") -> tuple[int, ...]:
    return tuple(max(axis.dim_value, 1) for axis in value.type.tensor_type.shape.dim)


def _needed(graph: "onnx.GraphProto", output: str) -> set[str]:
    """Returns the names of the values from which one is computed, with its own."""
    found = {output}
    for node in reversed(graph.node):
        if found.intersection(filter(None, node.output)):
            found.update(node.input)
    return found


class _Trial:
    """Tries the ways in which a script may have run a network, until one gives its actions.

    Attributes:
        channels: The deployment's channel for each of the network's observations.
    """

    def __init__(self, pair: Pair, network: _Network, earlier: list[pathlib.Path]) -> None:
        self._pair, self.network, self._earlier = pair, network, earlier
        rows = pair.deployment
        recorded = [name for name in rows.channels if signals.kind_of(name) == signals.OBS]
        if not recorded or "action" not in rows.channels:
            raise _CannotRun("the deployment's rows do not have both obs and action.")
        self.channels = {name: f"obs/{name}" for name in network.obs}
        if len(network.obs) == 1 and not set(self.channels.values()) <= set(recorded):
            self.channels = dict.fromkeys(network.obs, recorded[0])
        for name, channel in self.channels.items():
            if (given := reading.width(rows, channel)) != (size := math.prod(network.obs[name])):
                raise _CannotRun(
                    f"{network.path} takes {size} numbers as {name}, but the rows have {given}."
                )
        is_log = bool(rows.store.origin.logged)
        self._same = _SAME_IN_A_LOG if is_log else _SAME
        begins = reading.floats(rows, "episode_step")[:, 0, 0] == 0
        if network.memory and (is_log or not begins.any()):
            raise _CannotRun("it has a memory, and the rows do not show when that was empty.")
        first = int(begins.argmax()) if network.memory else 0
        window = slice(first, first + _MAX_ROWS + 1)
        self._first_action_step = rows.steps[first] + 1
        self._obs = {n: reading.floats(rows, c)[window, 0][:-1] for n, c in self.channels.items()}
        self._given, self._begins = reading.floats(rows, "action")[window, 0][1:], begins[window]
        self._is_usable = np.isfinite(np.hstack([*self._obs.values(), self._given]).sum(axis=1))
        self._is_usable &= ~self._begins[1:]
        if not self._is_usable.any():
            raise _CannotRun("no row has a finite observation and the action that followed it.")

    @functools.cached_property
    def is_normalised(self) -> bool | None:
        """Whether the recorded observations are normalised already, or None if nothing shows it.

        A number that holds a joint's motion moves `scale` times as much as the joint if it is raw,
        and `scale / std` times as much if it is normalised.
        """
        pair, model = self._pair, self._pair.own_model
        read = observations.in_reading_order(pair.training.store)
        widths = [reading.width(pair.training, channel) for channel in read]
        if len(self.network.obs) != 1 or not self.network.normalisers:
            return None
        ((name, normaliser),) = self.network.normalisers.items()
        if sum(widths) != len(normaliser.std):
            return None
        starts = dict(zip(read, np.cumsum([0, *widths]).tolist(), strict=False))
        ids = {
            labels.name_of(pair.trained_model, "joint", j): own for j, own in pair.joints.items()
        }
        obs, qpos, qvel = (
            np.nan_to_num(reading.floats(pair.deployment, channel)[:, 0]).std(axis=0)
            for channel in (self.channels[name], "qpos", "qvel")
        )
        moved = {quantities.JOINT_POS: qpos[model.jnt_qposadr]}
        moved[quantities.JOINT_VEL] = qvel[model.jnt_dofadr]
        raw, stds = [], []
        fitted = observations.channels_of(pair.training.store, read)
        for term in observations.of_excerpt(Excerpt(pair.training.store), fitted) if fitted else ():
            for each in term.components:
                if term.quantity in moved and each.part in ids:
                    at = starts[term.channel] + each.index
                    expected = abs(each.scale) * moved[term.quantity][ids[each.part]]
                    # A number whose std is near 1 looks the same either way.
                    if expected > 0 and obs[at] > 0 and not 0.7 < normaliser.std[at] < 1.4:
                        raw.append(obs[at] / expected)
                        stds.append(normaliser.std[at])
        if not raw:
            return None
        as_raw, as_normalised = (np.abs(np.log(raw) + k * np.log(stds)) for k in (0, 1))
        if np.mean((as_normalised < 0.2) & (as_normalised < as_raw)) > 0.7:
            return True
        return False if np.mean(as_raw < as_normalised) > 0.5 else None

    def findings(self) -> Iterator[Finding]:
        network, obs, resets = self.network, self._obs, self._begins[:-1]
        wanted = network.actions(obs, resets)
        if wanted.shape != self._given.shape:
            raise _CannotRun(
                f"{network.path} gives {wanted.shape[1]} actions, and the deployment has "
                f"{self._given.shape[1]}."
            )
        if not np.isfinite(wanted[self._is_usable]).all():
            raise _CannotRun(f"{network.path} gives actions that are not finite.")
        twice = (
            "The observation is normalised twice: once before training's network, and once more "
            f"by its own first layer, as in {network.path}. Leave out the script's normaliser."
        )
        if self._gives(wanted):
            if self.is_normalised:
                raw = {n: obs[n] * std + mean for n, (mean, std) in network.normalisers.items()}
                yield self._finding("normaliser", twice, network.actions(raw, resets))
            return
        if network.normalisers and self._gives(network.actions(obs, resets, is_bare=True)):
            text = f"The deployed network is {network.path} without its normaliser"
            if self.is_normalised is None:
                raise _CannotRun(
                    f"the deployed network is {network.path} without its normaliser, and the rows "
                    "do not show whether the script applies that by itself, as it must."
                )
            if not self.is_normalised:
                fix = "Export the network with it, or apply (obs - mean) / std in the script."
                yield self._finding("normaliser", f"{text}, and its input is raw. {fix}", wanted)
            return
        again = {n: (obs[n] - mean) / std for n, (mean, std) in network.normalisers.items()}
        if again and self._gives(network.actions({**obs, **again}, resets)):
            yield self._finding("normaliser", twice, wanted)
        elif network.memory and self._gives(network.actions(obs, np.ones_like(resets))):
            handed = ", ".join(f"{out} as {name}" for name, out in network.memory.items())
            text = f"The policy's memory is zeros at every call. Give each call the last {handed}."
            yield self._finding("memory", text, wanted)
        elif network.memory and self._gives(network.actions(obs, np.zeros_like(resets))):
            text = "The script keeps the policy's memory at a reset, and training clears it."
            yield self._finding("memory", text, wanted, WARNING)
        else:
            yield self._finding("weights", self._other_weights(), wanted, WARNING)

    def _other_weights(self) -> str:
        for path in self._earlier:
            try:
                other = _Network(path)
                is_alike = other.obs == self.network.obs
                if is_alike and self._gives(other.actions(self._obs, self._begins[:-1])):
                    return f"The deployed policy is {path}, but the newest is {self.network.path}."
            except (errors.Error, _CannotRun):
                continue
        return (
            f"The deployed network is not {self.network.path}. Check which file the script loads. "
            "If it is another checkpoint on purpose, give that with --policy."
        )

    def _miss(self, actions: np.ndarray) -> float:
        """Returns the difference from the deployment's actions, as a share of their size."""
        if actions.shape != self._given.shape:
            return math.inf
        ours, theirs = actions[self._is_usable], self._given[self._is_usable]
        size = np.maximum(np.linalg.norm([ours, theirs], axis=2).max(axis=0), 1e-6)
        # A log may have a few rows whose observation and action are of different calls.
        share = 0.5 if self._same == _SAME_IN_A_LOG else 0.9
        return float(np.quantile(np.linalg.norm(ours - theirs, axis=1) / size, share))

    def _gives(self, actions: np.ndarray) -> bool:
        return self._miss(actions) < self._same

    def _finding(self, topic: str, text: str, wanted: np.ndarray, severity: str = FAULT) -> Finding:
        misses = np.where(self._is_usable[:, None], np.abs(wanted - self._given), 0)
        row, index = np.unravel_index(np.nan_to_num(misses).argmax(), misses.shape)
        trained, own, miss = wanted[row, index], self._given[row, index], self._miss(wanted)
        least = 0.5 if severity == FAULT else 0.1
        of_training = np.where(self._is_usable, wanted[:, index], np.nan)
        sides = {"the deployment": self._given[:, index], "training's policy": of_training}
        return mismatch(
            f"policy/{topic}",
            least + (0.95 - least) * min(miss, 1),
            f"{text} The actions differ by {miss:.0%}: where training's policy gives "
            f"{trained:.3g} for action[{index}], the deployment's gave {own:.3g}.",
            severity,
            [self._pair.lines(f"action[{index}]", sides, self._first_action_step)],
            training=trained,
            deployment=own,
            file=str(self.network.path),
        )
