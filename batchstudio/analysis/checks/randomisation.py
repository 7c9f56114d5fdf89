"""Finds a randomiser that compounds or misses a twin, and envs that share their random numbers."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator

import mujoco
import numpy as np

from batchstudio.analysis import randomised, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import FAULT, WARNING, Finding, check
from batchstudio.analysis.measures import reading
from batchstudio.analysis.randomised import Parameter
from batchstudio.analysis.wording import counted, joined
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model.models import nominal_field
from batchstudio.history.schema import channels, labels

_KIND = "randomisation"
_MIN_ENVS = 4
# Fresh draws have a correlation of 0, and the first two steps of a random walk have 0.71.
_MIN_CORRELATION, _FALSE_ALARM_CHANCE = 0.55, 1e-4
# Jitter about each env's own value undoes half of its last change, and a random walk none of it.
_JITTER, _MIN_TRIPLES = -0.3, 20
# Envs that pick from a few starts would repeat one, but for a chance of exp(-6).
_PAIRS_PER_START = 6
# Workers that share their seeds make many copies, of which a sample of the envs shows only some.
_COPIED_SHARE = 0.2
_SEED_ADVICE = "Give each env its own seed, or split the random key for each env."


@check(title="A randomiser compounds", order=19, clips="some")
def compounding(history: BaseHistory) -> Iterator[Finding]:
    """Yields each field whose new value at a reset depends on the one before."""
    models = history.store.origin.models
    if not models.changes:
        return
    envs, first = np.asarray(history.env_ids), history.steps[0]
    is_start = history.read("episode_step") <= 1
    for field, changes in models.changes.items():
        own = np.isin(changes.envs, envs) & np.isin(changes.steps, history.steps)
        own[own] = is_start[changes.steps[own] - first, np.searchsorted(envs, changes.envs[own])]
        # At its start, an env's earlier value may be the nominal one, or unknown.
        own &= changes.steps > first
        order = np.lexsort((changes.steps[own], changes.envs[own]))
        env, step = changes.envs[own][order], changes.steps[own][order]
        if len(env) < _MIN_ENVS:
            continue
        both = {field: models.fields_of(np.tile(env, 2), np.append(step - 1, step))[field]}
        drawn = randomised.parameters(models, both)
        chance = _FALSE_ALARM_CHANCE / max(len(drawn), 1)
        pairs = (each.values.astype(float).reshape(2, -1) for each in drawn)
        memory = [_memory(before, after, env, chance) for before, after in pairs]
        if drifting := list(itertools.compress(drawn, memory)):
            yield _compounds(history, drifting, np.median(list(filter(None, memory))), env, step)


def _memory(before: np.ndarray, after: np.ndarray, envs: np.ndarray, chance: float) -> float:
    """Returns the correlation across resets if it is too high for `chance`, and else 0."""
    is_new = (before != after) & np.isfinite(after - before)
    before, after, envs = before[is_new], after[is_new], envs[is_new]
    if len(after) <= _MIN_ENVS or not randomised.varies(before) or not randomised.varies(after):
        return 0.0
    if (before > 0).all() and (after > 0).all():
        before, after = np.log(before), np.log(after)
    correlation, change = min(np.corrcoef(before, after)[0, 1], 1 - 1e-9), after - before
    errors = np.arctanh(max(correlation, 0)) * np.sqrt(len(after) - 3)
    # A curriculum goes up and down a ladder, and so meets the same values again and again.
    is_ladder = 2 * len(np.unique(after.astype(np.float32))) < len(after)
    follows = envs[1:] == envs[:-1]
    change = change - change.mean()
    is_jitter = follows.sum() >= _MIN_TRIPLES and (
        np.mean((change[1:] * change[:-1])[follows]) < _JITTER * np.mean(change**2)
    )
    is_clear = correlation >= _MIN_CORRELATION and errors >= np.sqrt(-2 * np.log(chance))
    return float(correlation) if is_clear and not is_ladder and not is_jitter else 0.0


def _compounds(
    history: BaseHistory,
    drifting: list[Parameter],
    correlation: float,
    envs: np.ndarray,
    steps: np.ndarray,
) -> Finding:
    first, models = drifting[0], history.store.origin.models
    values = first.values[len(envs) :]
    nominal = float(nominal_field(models.nominal, first.field)[first.where])
    worst = int(np.abs(values - nominal).argmax())
    text = (
        f"The {randomised.name_of(drifting)} drifts from episode to episode: over "
        f"{counted(len(envs), 'reset')}, the new value has a correlation of {correlation:.2f} with "
        f"the one before. In env {envs[worst]}, the {first.name} has reached {values[worst]:.3g}, "
        f"where the model has {nominal:.3g}. Apply each draw to the nominal value, and not to the "
        "present one."
    )
    numbers = {"correlation": correlation, "resets": len(envs), "value": values[worst]}
    place, topic = (envs[worst], steps[worst]), f"compounds/{first.field}"
    span = history.steps[evidence.rows_around(history, steps[worst] - history.steps.start)]
    course = models.fields_of(np.full(len(span), envs[worst]), span)[first.field][:, *first.where]
    line = {first.name: course.astype(float)}
    moments = (("at the last step", history.steps[-1]), ("at the first step", history.steps[0]))
    groups = tuple(_group(history, name, first.field, first.where, at) for name, at in moments)
    shown = [
        evidence.Lines(f"The {first.name}", int(envs[worst]), span, line, {"nominal": nominal}),
        evidence.Spread(f"Each env's {first.name}", groups),
    ]
    found = Finding(_KIND, FAULT, text, *place, values=numbers, topic=topic, explains=["cause"])
    return dataclasses.replace(found, evidence=shown)


def _group(
    history: BaseHistory, name: str, field: str, where: tuple[int, ...], step: int
) -> evidence.EnvValues:
    """Returns one number of each env's model at a step."""
    envs = history.store.env_ids
    values = history.store.origin.models.fields_of(envs, step)[field][:, *where]
    return evidence.EnvValues(name, envs, values.astype(float))


@check(title="A twin is not randomised", order=35, clips="some")
def missed_twin(history: BaseHistory) -> Iterator[Finding]:
    """Yields each field that is drawn for some of a robot's like parts, and not for the others."""
    models, last = history.store.origin.models, history.steps[-1]
    for drawn in randomised.every_draw(models, np.asarray(history.env_ids)):
        field, varied = drawn[0].field, {each.where for each in drawn}
        # A motor that fails now and then need not have failed on both sides.
        often = [e for e in drawn if len(np.unique(e.values)) >= max(len(e.values) / 4, _MIN_ENVS)]
        shapes = _shapes(models.nominal, field.partition("_")[0]) if often else []
        missed = {
            (twin, *each.where[1:]): each
            for each in often
            for twin, shape in enumerate(shapes)
            if shape and shape == shapes[each.where[0]] and (twin, *each.where[1:]) not in varied
        }
        if missed:
            names = (labels.parameter(models.nominal, field, where) for where in missed)
            fixed = randomised.name_of(Parameter(name, field, (), np.zeros(0)) for name in names)
            where, twin = next(iter(missed.items()))
            value = models.fields_of(history.env_ids[0])[field][where]
            low, high = twin.values.min(), twin.values.max()
            text = (
                f"The {fixed} is {value:.3g} in every env, but the {twin.name}, which is its twin, "
                f"ranges from {low:.3g} to {high:.3g}. Check the names or the indices that the "
                "randomiser writes to, and that a second write does not drop the first."
            )
            values = {"value": value, "low": low, "high": high}
            groups = tuple(
                _group(history, labels.parameter(models.nominal, field, at), field, at, last)
                for at in (where, twin.where)
            )
            shown = evidence.Spread("The two twins in each env", groups)
            topic = f"missed_twin/{field}"
            yield Finding(_KIND, WARNING, text, values=values, topic=topic, evidence=[shown])


def _shapes(model: mujoco.MjModel, kind: str) -> list[Hashable]:
    """Returns for each object of a kind what it shares with its mirror images, or else None."""

    def rounded(values: np.ndarray) -> tuple[float, ...]:
        return tuple(float(f"{each:.2g}") for each in np.abs(values).round(4).ravel())

    depths = [0]
    for parent in model.body_parentid[1:]:
        depths.append(depths[parent] + 1)
    bodies = [
        (model.body_rootid[b], depths[b], model.body_dofnum[b], rounded(model.body_mass[b : b + 1]))
        if model.body_weldid[b]
        else None
        for b in range(model.nbody)
    ]

    def geom(index: int) -> Hashable:
        body = bodies[model.geom_bodyid[index]]
        form = np.append(model.geom_size[index], model.geom_pos[index])
        touches = bool(model.geom_contype[index] | model.geom_conaffinity[index])
        looks = model.geom_type[index], rounded(form), model.geom_group[index]
        return body and (body, looks, touches)

    def joint(index: int) -> Hashable:
        body = model.jnt_bodyid[index]
        return bodies[body], index - model.body_jntadr[body]

    match kind:
        case "body":
            return list(bodies)
        case "geom":
            return [geom(index) for index in range(model.ngeom)]
        case "pair":
            pairs = zip(model.pair_geom1, model.pair_geom2, strict=True)
            return [frozenset(geom(each) or each for each in pair) for pair in pairs]
        case "jnt":
            return [joint(index) for index in range(model.njnt)]
        case "dof":
            return [(joint(j), dof - model.jnt_dofadr[j]) for dof, j in enumerate(model.dof_jntid)]
        case "actuator":
            targets = zip(skeleton.joint_of_actuator(model), model.actuator_biastype, strict=True)
            return [(joint(target), bias) if target >= 0 else None for target, bias in targets]
    return []


@check(title="Identical envs", overlay="trail", order=34, clips="some")
def identical_envs(history: BaseHistory) -> Iterator[Finding]:
    """Yields a finding if the envs do the same, or get the same random numbers."""
    # The envs of a branch are copies by design.
    if history.num_envs < 2 or history.store.is_branch:
        return
    groups = _copies(history)
    copied, shown = sum(map(len, groups)), [_of_copies(history, each) for each in groups[:1]]
    if len(groups) == 1 and copied == history.num_envs:
        text = (
            f"All {history.num_envs:,} envs are identical: they have the same state and action in "
            f"every step, so the batch has the experience of one env. {_SEED_ADVICE}"
        )
    elif len(groups) > 1 and copied >= _COPIED_SHARE * history.num_envs and not _is_grid(history):
        first, second = np.asarray(history.env_ids)[groups[0][:2]]
        text = (
            f"Of {history.num_envs:,} envs, {copied:,} are identical copies of only "
            f"{len(groups):,}. Envs {first} and {second}, for example, have the same state and "
            f"action in every step. {_SEED_ADVICE}"
        )
    elif history.num_envs >= _MIN_ENVS and (shared := dict(_shared_draws(history))):
        shown = list(shared.values())
        text = (
            f"All {history.num_envs:,} envs get identical random numbers, for {joined(shared)}. "
            f"{_SEED_ADVICE}"
        )
    else:
        return
    values, symptoms = (
        {"envs": history.num_envs},
        ["observation/dead/command", "command/never_given"],
    )
    found = Finding(_KIND, WARNING, text, None, None, "qpos", None, values, topic="identical")
    yield dataclasses.replace(found, explains=symptoms, evidence=shown)


def _of_copies(history: BaseHistory, group: np.ndarray, channel: str = "qpos") -> evidence.Exhibit:
    """Returns the liveliest number of a channel in a few envs, whose lines lie on one another."""
    values = reading.floats(history, channel, group[:_MIN_ENVS])
    index = int(np.nan_to_num(values[:, 0]).std(axis=0).argmax())
    envs = history.store.env_ids[group[:_MIN_ENVS]]
    lines = {f"env {env}": values[:, at, index] for at, env in enumerate(envs)}
    name = reading.label(channel, reading.component(history, channel, index))
    return evidence.lines(history, -1, group[0], f"{name}, with its copies", lines)


def _copies(history: BaseHistory) -> list[np.ndarray]:
    """Returns the positions of each group of envs that move, and do the same in every step."""
    names = [name for name in ("qpos", "qvel", "action", "reward") if name in history.channels]
    rows = {name: history.read(name) for name in names}
    is_task = "reward" in names and history.read("done").any()

    def are_copies(group: np.ndarray) -> bool:
        if any(randomised.varies(each[:, group].swapaxes(0, 1), 1).any() for each in rows.values()):
            return False
        # Copies of a scene that nothing drives and nothing ends are no mistake.
        is_driven = "action" in rows and randomised.varies(rows["action"][1:, group[0]]).any()
        return bool((is_driven or is_task) and randomised.varies(rows["qpos"][:, group[0]]).any())

    if are_copies(everyone := np.arange(history.num_envs)):
        return [everyone]
    _, which, counts = np.unique(rows["qpos"][-1], axis=0, return_inverse=True, return_counts=True)
    alike = (np.flatnonzero(which.ravel() == each) for each in np.flatnonzero(counts > 1))
    return sorted(filter(are_copies, alike), key=min)


def _is_grid(history: BaseHistory) -> bool:
    """Returns whether the envs are given commands that a person has typed, as in an evaluation."""
    has_command = reading.width(history, "command") > 0
    return has_command and not _looks_random(reading.floats(history, "command")).any()


def _shared_draws(history: BaseHistory) -> Iterator[tuple[str, evidence.Exhibit]]:
    """Yields the words and the proof for what looks drawn at random, and is alike in all envs."""
    everyone = np.arange(history.num_envs)
    if _share_starts(history):
        starts = _of_copies(history, everyone, channels.RESET_QPOS)
        yield "the states in which their episodes begin", starts
    for name in ("command", channels.COMMAND_GOAL):
        if reading.width(history, name) and len(history.steps) > 1:
            command = reading.floats(history, name)[1:]
            # A command that changes all the time follows a schedule.
            is_held = (command[1:] == command[:-1]).all(axis=2).sum() > 0.9 * command[..., 0].size
            # Envs that restart at other times are at other places in the same series.
            drawn = np.unique(command.reshape(-1, command.shape[2]), axis=0)
            is_common = (command[..., None, :] == drawn[: 2 * _MIN_ENVS]).all(axis=3).any(axis=0)
            is_random = _looks_random(drawn[: 2 * _MIN_ENVS]).sum(axis=1) >= 2
            if is_held and is_random.any() and np.median(is_common.mean(axis=0)[is_random]) > 0.75:
                yield "their commands", _of_copies(history, everyone, name)
                break
    models = history.store.origin.models
    for field, values in models.fields_of(history.env_ids).items():
        if field not in randomised.DERIVED_FIELDS and not randomised.varies(values).any():
            nominal = nominal_field(models.nominal, field).astype(float)
            own = values[0].astype(float)
            with np.errstate(all="ignore"):
                forms = own, own / nominal, own - nominal
            is_new = randomised.varies(np.stack([own, nominal]), 0.01)
            is_random = is_new & np.all([_looks_random(each) for each in forms], axis=0)
            if is_random.any() and not field.endswith(("quat", "inertia")):
                where = tuple(np.argwhere(is_random)[0].tolist())
                name = labels.parameter(models.nominal, field, where)
                group = _group(history, "all", field, where, history.steps[-1])
                shown = evidence.Spread(f"Each env's {name}", (group,))
                yield f"the {name} ({own[where]:.4g})", shown


def _share_starts(history: BaseHistory) -> bool:
    """Returns whether the envs go through the same series of starts, and never repeat one."""
    if channels.RESET_QPOS not in history.channels:
        return False
    states = np.concatenate([history.read(name) for name in channels.AFTER_RESET], axis=2)
    is_first = history.read("episode_step") == 1
    is_first[0] = True
    is_first &= np.isfinite(states).all(axis=2) & (history.read("episode_step") > 0)
    envs, rows = np.nonzero(is_first.T)
    if not len(envs):
        return False
    distinct, which = np.unique(states[rows, envs], axis=0, return_inverse=True)
    uses = len(set(zip(envs.tolist(), which.ravel().tolist(), strict=True)))
    is_shared = uses == len(envs) >= len(distinct) * history.num_envs / 3
    return is_shared and len(envs) - history.num_envs >= _PAIRS_PER_START * len(distinct)


def _looks_random(values: np.ndarray) -> np.ndarray:
    """Returns which values have more than three digits, unlike those that a person types."""
    with np.errstate(all="ignore"):
        digits = values * 10.0 ** (2 - np.floor(np.log10(np.abs(values))))
        return np.isinf(values) | (np.abs(digits - digits.round()) > 0.02)
