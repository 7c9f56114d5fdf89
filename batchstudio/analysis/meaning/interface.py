"""Describes a policy's inputs and outputs, for whoever writes the script that deploys it.

A fitted number is given as the simplest one that the rows allow, so that it can be copied.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchstudio.analysis.meaning import actions, observations, quantities
from batchstudio.analysis.meaning.actions import ActionMeaning
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.meaning.observations import ObservationTerm
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels

UNKNOWN = "unknown"
_SURE = 3.5  # standard errors
_MAX_DIGITS = 4
_FRAMES_AND_UNITS = {
    "joint_pos": "rad or m",
    "joint_vel": "rad/s or m/s",
    "joint_sin": "sine of the angle",
    "joint_cos": "cosine of the angle",
    "gravity": "unit vector down, base frame",
    "last_action": "the policy's raw output",
    "command.*": "as the task gives it",
    ".*_lin_vel": "m/s, {body} frame",
    ".*_ang_vel": "rad/s, {body} frame",
    ".*_lin_vel_world": "m/s, world frame",
    ".*_ang_vel_world": "rad/s, world frame",
    "base_up": "the base's z axis, world frame",
    "base_quat": "quaternion, base to world",
    "base_euler": "rad, about the world's x, y, z",
    "base_xmat": "matrix, base to world",
    "base_pos": "m, world frame",
}

_Entry = dict[str, Any]


def of(history: BaseHistory) -> _Entry | None:
    """Returns the description as JSON, or None if the rows have no observation and no action."""
    store = history.store
    read = observations.in_reading_order(store)
    if not store.steps or not (read or "action" in history.channels):
        return None
    rows, fitted = Excerpt(store), observations.channels_of(store, read)
    terms = observations.of_excerpt(rows, fitted) if fitted else ()
    with np.errstate(all="ignore"):
        held = quantities.of_rows(rows) if terms else []
        inputs = [
            {
                "channel": name,
                "size": math.prod(history.channels[name]),
                "terms": _terms(rows, name, [t for t in terms if t.channel == name], held),
            }
            for name in read
        ]
        outputs = _outputs(rows, actions.of(history)) if "action" in rows else []
    return {"dt": history.dt, "inputs": inputs, "outputs": outputs}


def simplest(value: float, tolerance: float = 0.0) -> float:
    """Returns the roundest number within a tolerance of a value. It has 4 digits at most."""
    if not max(tolerance, 1e-6) < abs(value) < math.inf:
        return 0.0
    first = -math.floor(math.log10(abs(value)))
    rounded = [round(float(value), places) for places in range(first - 1, first + _MAX_DIGITS)]
    return next((each for each in rounded if abs(each - value) <= tolerance), rounded[-1])


def _encoder_biases(rows: Excerpt, joints: Sequence[str]) -> np.ndarray:
    """Returns `[steps, envs, joints]`, what mjlab adds to a position and takes off a target."""
    found = np.zeros((*rows.age.shape, len(joints)))
    for channel in (name for name in rows.names if name.startswith(channels.ENCODER_BIAS)):
        entity = channel.removeprefix(channels.ENCODER_BIAS)
        for column, name in enumerate(rows.given_names(channel)):
            found[..., np.isin(joints, [name, f"{entity}/{name}"])] = rows[channel][..., [column]]
    return found


def _terms(
    rows: Excerpt, channel: str, terms: list[ObservationTerm], held: list[quantities.Quantity]
) -> list[_Entry]:
    """Returns a channel's terms and the stretches between them, in their order."""
    found = [_term(rows, term, held) for term in terms]
    known = {index for each in found for index in each["indices"]}
    names = [re.sub(r"\.?\d+$", "", name) for name in rows.given_names(channel)]
    stretches = itertools.groupby(range(len(names)), lambda at: None if at in known else names[at])
    for name, indices in ((name, list(each)) for name, each in stretches if name is not None):
        seen = np.unique(rows[channel][rows.is_sound][:, indices])
        constant = float(seen[0]) if len(seen) == 1 and rows.is_sound.sum() > 1 else None
        entry = {"indices": indices, "quantity": UNKNOWN, "task_name": name or None}
        found.append(entry | {"constant": constant})
    return sorted(found, key=lambda each: each["indices"][0])


def _term(rows: Excerpt, term: ObservationTerm, held: list[quantities.Quantity]) -> _Entry:
    indices = [each.index for each in term.components]
    scales, offsets, noises = np.transpose([(c.scale, c.offset, c.noise) for c in term.components])
    seen = rows[term.channel][..., indices]
    count, centres = rows.is_sound.sum(), np.nan_to_num(seen[rows.is_sound]).mean(axis=0)
    motions = np.nan_to_num(seen[rows.is_sound]).var(axis=0) - noises**2
    # The numbers of a term share their scale, unless they clearly have several.
    weights = np.maximum(motions / np.maximum(noises**2, 1e-20), 0.01)
    shared = (np.abs(scales)[:, None] == np.abs(scales)) @ weights
    scale_doubts = _SURE * np.abs(scales) / np.sqrt(count * shared)
    rounded = np.array(list(map(simplest, scales, np.minimum(scale_doubts, np.abs(scales) / 4))))
    # The fit is best known at the mean, so that is kept when the scale is rounded.
    levels = offsets + (1 - rounded / scales) * (centres - offsets)
    doubts = _SURE * noises / np.sqrt(count)
    order = [each.part for each in term.components]
    for quantity in (each for each in held if each.name == term.quantity and each.is_measured):
        if quantity.site == term.site and set(order) <= set(quantity.parts):
            values = quantity.values[..., [quantity.parts.index(part) for part in order]]
            misses = seen - rounded * earlier(values, int(term.lag))
            known = rounded * _encoder_biases(rows, order) * (term.quantity == quantities.JOINT_POS)
            shift, doubt = _bias(misses, known, rows.age > term.lag)
            levels, doubts = levels - shift, np.maximum(doubts, doubt)
            break
    if term.quantity == quantities.ACTION:
        order = [f"action[{rows.given_names('action').index(part)}]" for part in order]
    return {
        "indices": indices,
        "name": term.name,
        "quantity": term.quantity,
        "units": _units(term),
        "site": term.site,
        "order": order,
        "scale": rounded.tolist(),
        "offset": list(map(simplest, levels.tolist(), doubts.tolist())),
        # A command that is observed before it is recorded is simply the present one.
        "lag": round(max(term.lag, 0.0), 3),
        "noise": [simplest(noise, 0.1 * noise) for noise in noises.tolist()],
        "clip": [each.clip for each in term.components],
        "scale_tolerance": [simplest(doubt, 0.3 * doubt) for doubt in scale_doubts.tolist()],
        "offset_tolerance": [simplest(doubt, 0.3 * doubt) for doubt in doubts.tolist()],
    }


def _bias(misses: np.ndarray, known: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns how much the envs' own biases add to the mean of `[steps, envs, n]`, and a doubt.

    `known` are biases that the numbers may have. They are taken if the envs then agree better.
    """
    is_used = is_used & np.isfinite(misses + known).all(axis=2)
    envs = np.flatnonzero(is_used.any(axis=0))
    if len(envs) < 2:
        return np.zeros(misses.shape[2]), 0.0
    plain, corrected = (
        np.var([np.median(each[is_used[:, e], e], axis=0) for e in envs], axis=0, ddof=1).mean()
        for each in (misses, misses - known)
    )
    doubt = _SURE * math.sqrt(min(plain, corrected) / len(envs))
    return known[is_used].mean(axis=0) * (corrected < plain), doubt


def _units(term: ObservationTerm) -> str:
    fitting = (
        text for name, text in _FRAMES_AND_UNITS.items() if re.fullmatch(name, term.quantity)
    )
    body = re.sub(r"_(lin|ang)_vel$", "", term.quantity)
    return next(fitting, "MuJoCo's units").format(body=body)


def _outputs(rows: Excerpt, meanings: Sequence[ActionMeaning]) -> list[_Entry]:
    """Returns an entry for each action and each actuator that it drives."""
    action, offsets = rows["action"], {}
    servos = [m for m in meanings if m.control == actions.POSITION]
    servos = [m for m in servos if not (m.in_script or m.is_relative or m.smoothing)]
    if servos and (is_used := rows.age > max(each.lag for each in servos)).any():
        misses = np.dstack(
            [
                rows["ctrl"][..., m.actuator] - m.scale * earlier(action[..., m.index], m.lag)
                for m in servos
            ]
        )
        known = -_encoder_biases(rows, [each.name for each in servos])
        shifts, doubt = _bias(misses, known, is_used)
        # A fitted offset is that of the median env, with its bias.
        exact = np.median((misses - known)[is_used], axis=0)
        for each, shift, value in zip(servos, shifts, exact, strict=True):
            offsets[each] = simplest(value if shift else each.offset, max(doubt, 1e-4))
    model, found = rows.origin.models.nominal, []
    for each in meanings:
        passive = 0 if each.joint is None else model.dof_damping[model.jnt_dofadr[each.joint]]
        entry = {
            "index": each.index,
            "name": each.name,
            "control": each.control,
            "scale": simplest(each.scale, 1e-4 * abs(each.scale)),
            "offset": offsets.get(each, simplest(each.offset, 1e-4)),
            "is_relative": each.is_relative,
            "accumulates": each.accumulates,
            "kp": simplest(each.kp),
            "kd": simplest(each.kd),
            "joint_damping": simplest(float(passive)),
            "lag": each.lag,
            "smoothing": simplest(each.smoothing, 1e-3),
        }
        found.append(entry)
    unknown = set(range(action.shape[2])) - {each.index for each in meanings}
    found += [{"index": index, "control": UNKNOWN} for index in unknown]
    return sorted(found, key=lambda each: each["index"])


def input_rows(channel: _Entry, outputs: list[_Entry]) -> tuple[list[list[str]], list[str]]:
    """Returns the table of one of the inputs, and the lists that are too long for its cells."""
    known = [each for each in outputs if each["control"] != UNKNOWN]
    table, lists = [[channel["channel"], "holds", "in", "order", "scale", "offset", "lag"]], []

    def cell(place: str, what: str, words: list[str]) -> str:
        if len(words) <= 4 or len(set(words)) == 1:
            return ", ".join(words if len(set(words)) > 1 else words[:1])
        text = f"{what}: {', '.join(words)}"
        same = next((line for line in lists if line.endswith(f" {text}")), None)
        lists.extend([] if same else [f"{place} {text}"])
        return f"as {same.partition(' ')[0]}" if same else "see below"

    for term in channel["terms"]:
        place = _places(term["indices"])
        if term["quantity"] == UNKNOWN:
            notes = [f"the task's {term['task_name']}"] * bool(term["task_name"])
            notes += [] if term["constant"] is None else [f"always {term['constant']:.4g} here"]
            table.append([place, UNKNOWN, ", ".join(notes), "", "", "", ""])
            continue
        order = [part.rpartition("/")[2] for part in term["order"]]
        is_as_actions = term["order"] == [each["name"] for each in known]
        is_as_actions |= term["order"] == [f"action[{each['index']}]" for each in outputs]
        scale, offset = ([f"{x:g}" for x in term[name]] for name in ("scale", "offset"))
        is_default = False
        if is_as_actions and term["quantity"] == quantities.JOINT_POS and any(term["offset"]):
            misses = np.multiply(term["scale"], [e["offset"] for e in known]) + term["offset"]
            is_default = (np.abs(misses) <= 2 * np.array(term["offset_tolerance"]) + 1e-3).all()
        doubt = max(term["scale_tolerance"])
        if ends := [end for clip in term["clip"] if clip for end in clip]:
            lists.append(f"{place} is clipped, to between {min(ends):.4g} and {max(ends):.4g}")
        is_rough = doubt > 0.05 * max(map(abs, term["scale"]))
        table.append(
            [
                place,
                term["quantity"],
                term["units"] + (f", at {term['site']}" if term["site"] else ""),
                "as the actions" if is_as_actions else cell(place, "order", order),
                cell(place, "scale", scale) + f" (within {doubt:g})" * is_rough,
                "-scale * default" if is_default else cell(place, "offset", offset),
                f"{term['lag']:g}",
            ]
        )
    return table, lists


def output_rows(outputs: list[_Entry]) -> Iterator[list[str]]:
    """Yields the table of the actions."""
    yield ["action", "drives", "sets", "scale", "default", "kp", "kd", "lag"]
    for is_known, group in itertools.groupby(outputs, lambda each: each["control"] != UNKNOWN):
        entries = list(group)
        if not is_known:
            yield [_places([each["index"] for each in entries]), UNKNOWN, *[""] * 6]
        for each in entries * is_known:
            sets = each["control"].replace(actions.OTHER, "ctrl")
            if each["is_relative"]:
                sets += f", added to the {'last target' if each['accumulates'] else 'position'}"
            sets += f", keeping {each['smoothing']:g} of the last" * bool(each["smoothing"])
            numbers = [f"{each[name]:g}" for name in ("scale", "offset", "kp", "kd", "lag")]
            if each["kd"] and each["joint_damping"]:
                numbers[3] += f" ({each['joint_damping']:g} in the joint)"
            yield [_places([each["index"]]), each["name"], sets, *numbers]


def _places(indices: list[int]) -> str:
    """Returns Python's index or slice for them, such as `[9:21]`."""
    if len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"[{indices[0]}:{indices[-1] + 1}]"
    return str(indices).replace(" ", "")
