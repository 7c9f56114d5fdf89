"""The commands that ask about rows, as a `History`'s methods do: `read`, `rank`, `cross-check`."""

import argparse
import contextlib
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from batchstudio import errors
from batchstudio.cli import arguments, output
from batchstudio.history.schema.json_text import Json

if TYPE_CHECKING:
    from batchstudio.analysis.history import History
    from batchstudio.api.runs import Clip, Run

READ_SUMMARY = "Print a channel of some envs and steps, or a curve of a run."
RANK_SUMMARY = "List the envs in which a channel is lowest or highest."
CROSS_CHECK_SUMMARY = "Repeat an env's steps in C MuJoCo, and say where the two part."

# Text has this many steps, and this many envs or components, unless the user names more.
_SHOWN_STEPS, _SHOWN_COLUMNS = 20, 12
_MAX_NUMBERS = 1_000_000


class _Opened(NamedTuple):
    """The history that a command reads. If it is of a run, `clip` is the one that was chosen."""

    history: "History"
    clip: "Clip | None" = None

    @property
    def envs(self) -> list[int]:
        """Its envs. Those of a clip begin with the worst."""
        worst = self.clip.files.envs if self.clip else ()
        return list(dict.fromkeys([*worst, *self.history.env_ids]))

    def printout(self, data: dict[str, Json], *lines: str) -> output.Printout:
        """Returns a result together with the clip that it is of."""
        from batchstudio.history.region import span

        about, heading = None, ""
        if clip := self.clip:
            about = {"step": clip.step, "why": clip.why, "envs": self.envs, "sample": clip.sample}
            heading = (
                f"From the {clip.why} clip of step {clip.step:,}, which has steps "
                f"{span(self.history.steps)} of {self.history.num_envs:,} of the run's envs."
            )
        text = "\n".join(filter(None, [heading, *lines]))
        return output.Printout(data | {"clip": about}, text, is_compact=True)


def add_read_options(parser: arguments.Parser) -> None:
    _add_channel(parser, "a name that `info` lists, or a derived one such as 'contact(foot)'")
    parser.add_argument("--envs", type=arguments.envs, metavar="0,3,8:12", help="default: all")


def read(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.api.runs import Run

    if parsed.envs == []:
        raise errors.Error("--envs chooses no env. In A:B, B is left out.")
    source, name = _source(parsed), parsed.channel
    wants_rows = (parsed.step, parsed.steps, parsed.envs, parsed.component) != (None,) * 4
    if isinstance(source, Run):
        is_only_a_curve = name.startswith(("learner/", "episodes/"))
        if is_only_a_curve and wants_rows:
            raise errors.Error(f"{name} is a curve, and no clip has it. Give only its name.")
        if is_only_a_curve or (name in source.curves and not wants_rows):
            return _read_curve(source, name)
    return _read_rows(parsed, _with_steps(parsed, source, parsed.envs or ()))


def _read_curve(run: "Run", name: str) -> output.Printout:
    from batchstudio.analysis import progress
    from batchstudio.history.runs.run_folder import PERCENTILES

    (steps, values), index = run.curve(name), run.reader.read()
    counts = [progress.train_step_at(index, step) for step in steps.tolist()]
    rows = [
        (step, "" if count is None else count, *point)
        for step, count, point in zip(steps.tolist(), counts, values.tolist(), strict=True)
    ]
    shown = rows[:: -max(math.ceil(len(rows) / _SHOWN_STEPS), 1)][::-1]
    lines = [output.table([("step", "train_step", *(f"{p}%" for p in PERCENTILES)), *shown])]
    if len(shown) < len(rows):
        lines.append(f"These are {len(shown)} of {len(rows):,} points. --json gives all.")
    data = {"curve": name, "steps": steps.tolist(), "train_steps": counts}
    data |= {"percentiles": PERCENTILES, "values": values.tolist()}
    return output.Printout(data, "\n".join(lines), is_compact=True)


def _read_rows(parsed: argparse.Namespace, opened: _Opened) -> output.Printout:
    from batchstudio.history import derived, region, search

    history, channel = opened.history, parsed.channel
    store = history.store
    measure = search.measure_of(store, channel, parsed.component)
    shape = derived.layout_with(store, channel).fields[channel].shape
    columns = range(math.prod(shape))[measure.columns(math.prod(shape))]
    envs, left_out = parsed.envs or (history.env_ids if parsed.json else opened.envs), []
    if not parsed.json and not parsed.envs:
        envs = envs[: _SHOWN_COLUMNS if len(columns) == 1 else 1]
        left_out.append((len(envs), history.num_envs, "envs (--envs)"))
    if not parsed.json and parsed.component is None:
        left_out.append((_SHOWN_COLUMNS, len(columns), "components (--component)"))
        columns = columns[:_SHOWN_COLUMNS]
    with contextlib.ExitStack() as paused:
        present = paused.enter_context(region.everything(store)).steps
        steps = arguments.steps_in(parsed.steps, present)
        if not parsed.json and parsed.steps is None:
            left_out.append((_SHOWN_STEPS, len(steps), "steps (--steps)"))
            end = steps.stop if parsed.step is None else parsed.step + _SHOWN_STEPS // 4
            steps = steps[max(min(end, steps.stop) - _SHOWN_STEPS - steps.start, 0) :]
            steps = steps[:_SHOWN_STEPS]
        region.checked_steps(store, steps)
        if (count := len(steps) * len(envs) * len(columns)) > _MAX_NUMBERS:
            raise errors.Error(
                f"That would print {count:,} numbers, and the limit is {_MAX_NUMBERS:,}. Choose "
                "fewer with --envs, --steps or --component."
            )
        if history.trainer is not None and search.is_derived(store, measure):
            # The trainer goes on while the channel is computed.
            history = history.snapshot(envs, range(steps[0], steps[-1] + 1))
            paused.close()
        found = history.read(channel, envs, steps)
    values = found.reshape(len(steps), len(envs), -1)[..., columns.start : columns.stop]
    names = store.origin.component_names(channel, shape)[columns.start : columns.stop]
    if parsed.json:
        is_whole = parsed.component is None
        shaped = found if is_whole else values[..., 0] if len(columns) == 1 else values
        data = {"channel": channel, "steps": list(steps), "envs": envs}
        return opened.printout(
            data | {"components": names if shape else [], "values": shaped.tolist()}
        )
    by_step = zip(steps, values.tolist(), strict=True)
    if len(columns) == 1:
        rows = [("step", *(f"env {env}" for env in envs))]
        rows += [(step, *(value for (value,) in own)) for step, own in by_step]
    else:
        rows = [("step", "env", *names)]
        rows += [(step, env, *own[i]) for step, own in by_step for i, env in enumerate(envs)]
    parts = ", ".join(f"{n} of {total:,} {what}" for n, total, what in left_out if n < total)
    return opened.printout({}, output.table(rows), parts and f"These are {parts}.")


def add_rank_options(parser: arguments.Parser) -> None:
    _add_channel(parser, "a vector is ranked by its norm, unless a component is given")
    add = parser.add_argument
    add("--reduce", metavar="min|max|mean|sum|last", help="default: min, or max for highest")
    add("--order", metavar="lowest|highest", help="which come first (default: highest for max)")
    add("-k", "--k", type=int, default=8, metavar="N", help="how many envs to list (default: 8)")


def rank(parsed: argparse.Namespace) -> output.Printout:
    opened = _with_steps(parsed, _source(parsed), ())
    history = opened.history
    reduce = parsed.reduce or ("max" if parsed.order == "highest" else "min")
    what = parsed.channel + ("" if parsed.component is None else f"[{parsed.component}]")
    hits = history.rank(
        parsed.channel,
        reduce,
        parsed.k,
        order=parsed.order,
        steps=parsed.steps and arguments.steps_in(parsed.steps, history.steps),
        component=parsed.component,
    )
    return opened.printout(
        {"channel": parsed.channel, "hits": [hit._asdict() for hit in hits]},
        output.table([("env", "step", f"{reduce} of {what}"), *hits]),
    )


def add_cross_check_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    add = parser.add_argument
    add("--env", type=int, metavar="N", help="default: a clip's worst, or else the first")
    add("--step", type=int, metavar="N", help="where to start (default: its last episode's start)")
    add("--count", type=int, default=250, metavar="N", help="the most steps (default: 250)")
    add("--tolerance", type=float, default=0.01, metavar="GAP", help="in m or rad (default: 0.01)")
    output.add_json(parser)


def cross_check(parsed: argparse.Namespace) -> output.Printout:
    from batchstudio.analysis import cross_check as checking
    from batchstudio.history import region

    envs = [] if parsed.env is None else [parsed.env]
    opened = _with_clip(_source(parsed), parsed.step, envs)
    history, env, step = opened.history, (envs or opened.envs)[0], parsed.step
    if history.trainer is not None:
        history = history.snapshot([env])
    if step is None:
        # An episode must have two rows for there to be a step between them.
        ends = history.read("done", env)[:-2, 0].nonzero()[0]
        step = history.steps[int(ends[-1]) + 1 if len(ends) else 0]
    found = checking.cross_check(history, env, step, count=parsed.count, tolerance=parsed.tolerance)
    data = {
        "env": env,
        "steps": list(found.steps),
        "parted": found.parted,
        "verdict": found.verdict,
        "restarts": found.restarts,
        "gap": found.gap.tolist(),
        "step_gap": found.step_gap.tolist(),
    }
    lines = {
        "checked": f"env {env}, steps {region.span(found.steps)}",
        "gap": f"up to {found.gap.max():.2g}, and up to {found.step_gap.max():.2g} in one step",
        "parted": "never" if found.parted is None else f"at step {found.parted}",
        "verdict": found.verdict,
    }
    return opened.printout(data, output.headed(lines))


def _add_channel(parser: arguments.Parser, what: str) -> None:
    arguments.add_source(parser)
    add = parser.add_argument
    add("channel", metavar="CHANNEL", help=what)
    add("--component", type=_component, metavar="NAME", help="a name or an index")
    add("--steps", type=arguments.steps, metavar="A:B[:STRIDE]", help="B is left out")
    add("--step", type=int, metavar="N", help="of a run, the clip nearest to it (default: newest)")
    output.add_json(parser)


def _component(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _source(parsed: argparse.Namespace) -> "Run | History":
    from batchstudio.api.runs import Run

    source = arguments.run_or_source(parsed)
    if source.reader.read().is_live if isinstance(source, Run) else source.trainer is not None:
        # Leave the GPU's memory to the trainer.
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    return source


def _with_steps(
    parsed: argparse.Namespace, source: "Run | History", envs: Sequence[int]
) -> _Opened:
    """Like `_with_clip`, for a command in which `--step` does nothing but choose a clip."""
    start = parsed.steps and parsed.steps.start
    opened = _with_clip(source, start if parsed.step is None else parsed.step, envs)
    if parsed.step is not None and opened.clip is None:
        raise errors.Error("--step chooses a clip of a run. To choose rows, give --steps.")
    return opened


def _with_clip(source: "Run | History", step: int | None, envs: Sequence[int]) -> _Opened:
    """Of a run, opens the clip with those envs that is nearest to a step, or else to its end."""
    from batchstudio.api import sending
    from batchstudio.api.runs import Run

    if not isinstance(source, Run):
        return _Opened(source)
    if step is None:
        step = max((clip.step for clip in source.clips), default=0)
    clip = sending.clip_near(source, step, envs)
    return _Opened(clip.history, clip)
