"""Makes the HTML of an evaluation's page, of a run's, and of a clip's caption. All open offline."""

import html
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.analysis import progress
from batchstudio.analysis.checks.registry import NOTE
from batchstudio.analysis.history import History
from batchstudio.base import long_jobs, machine
from batchstudio.evaluation import wording
from batchstudio.evaluation.wording import Table
from batchstudio.history.base_history import Frame
from batchstudio.history.runs.run_folder import LEARNER
from batchstudio.history.runs.run_index import RunIndex
from batchstudio.history.schema.channels import REWARD_TERMS
from batchstudio.rendering import plots

Findings = Sequence[Mapping[str, Any]]

_MAX_FRAMES, _MAX_SECONDS = 200, 5.0
_MAX_CURVES = 30
_MAX_SCENES, _MAX_ENVS = 3, 4
_SURVIVAL = "Green is the range in training, and red is the mildest value that fails."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d232b; max-width: 980px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.6em; margin-bottom: 0 }
h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #d8dce2 }
table { border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums }
th, td { padding: .15em 1.6em .15em 0; text-align: left }
th, .small { color: #5b6470; font-weight: normal; font-size: .9em }
svg { display: block; max-width: 100%; height: auto }
iframe { width: 100%; height: 560px; border: 1px solid #d8dce2 }
li { margin-bottom: .5em }
.verdict { background: #eef3fa; border-left: 4px solid #2563a8; padding: .7em 1em }
.fault { color: #b3261e } .warning { color: #9a5b00 } .note { color: #5b6470 }
"""
_CAPTION_STYLE = """
#caption { position: fixed; top: 0; right: 0; z-index: 10; max-width: 460px; max-height: 45%;
  overflow: auto; padding: .4em .8em; background: #ffffffd8; color: #1d232b;
  font: 13px/1.4 system-ui, sans-serif }
#caption ol { padding-left: 1.4em; margin: .3em 0 }
.fault { color: #b3261e } .warning { color: #9a5b00 } .note { color: #5b6470 }
"""


class Shown(NamedTuple):
    """One env of a history that a page plays, and the words under it."""

    history: History
    env: int
    label: str


def has_3d() -> bool:
    """Returns whether clips can be drawn. mjlab brings an mjviser that is too old for that."""
    return not machine.has_only_probe() and all(map(importlib.util.find_spec, ("viser", "mjviser")))


def telling_envs(history: History, named: Iterable[int | None]) -> dict[int, str]:
    """Returns the envs that a page plays unless it is told which, with the words for each.

    Those are the `named` ones, or else the first. A run's clip adds its worst, and a usual one.
    """
    envs = [env for env in named if env is not None and env in history.env_ids]
    if kept := history.store.origin.kept:
        envs += kept.envs_among(history.env_ids)[:1]
    if sample := history.store.origin.sample:
        hits = history.rank("reward", "mean", _MAX_ENVS) if "reward" in history.channels else []
        envs += [hit.env for hit in hits]
    chosen = list(dict.fromkeys(envs))[: _MAX_ENVS - 1] or history.env_ids[:1]
    usual = [env for env in sample or () if env not in chosen][:1]
    return {env: f"env {env}" + " (drawn at random)" * (env in usual) for env in [*chosen, *usual]}


def of_evaluation(data: Mapping[str, Any], clip: Callable[[str], History], folder: str) -> str:
    """`clip` opens one of the report's clips. `folder` is where the report is."""
    tables, about = wording.tables(data), f"{data['policy']}, on {data['backend']}"
    parts = [_text("p", about, "small"), _text("p", data["verdict"], "verdict")]
    parts += ["<h2>Findings</h2>", _findings(data["findings"])]
    drawn = {
        "tracking": lambda: plots.tracking(data["tracking"]),
        "feet": lambda: plots.footfall(data["footfall"]),
        "limits": lambda: plots.survival(data["limits"]) + _text("p", _SURVIVAL, "small"),
        "relies_on": lambda: plots.bars(
            {name: 100 * loss for name, loss in data["relies_on"].items()}, "reward lost (%)"
        ),
    }
    # A robot has many actuators, so their table comes last.
    for key in sorted(tables, key="actuators".__eq__):
        parts += [_table(tables[key]), drawn.get(key, str)()]
    labels = {data["clip"]: "own conditions"}
    for each in data.get("limits", {}).values():
        if each["clip"]:
            value = wording.number(each["fails"], each["unit"])
            labels[each["clip"]] = f"{each['label']} {value}: {each['way']}"
    text = "They show a usual env under the task's own conditions, and each mildest failure."
    parts += ["<h2>Clips</h2>", _text("p", f"{text} Their files are {', '.join(labels)}.", "small")]
    parts.append(_scenes((Shown(clip(path), 0, label) for path, label in labels.items()), folder))
    parts += [_text("p", note, "small") for note in data["notes"]]
    return _document(f"Evaluation in {data['task']}", parts)


def of_run(
    title: str, index: RunIndex, findings: Findings, shown: Iterable[Shown], folder: str
) -> str:
    lines = progress.TrainingProgress.of(index).lines()
    summary = "<br>".join(f"{_text('b', head)} {_escaped(text)}" for head, text in lines.items())
    parts = [_text("p", index.setup.command or folder, "small")]
    parts += [f'<p class="verdict">{summary}</p>'] * bool(lines)
    parts += ["<h2>Findings</h2>", _findings(findings)]
    if index.points:
        parts += ["<h2>Curves</h2>", *_curves(index, findings)]
    if index.clips:
        parts += ["<h2>Clip</h2>", _scenes(shown, folder)]
    return _document(title, parts)


def with_caption(scene: str, title: str, findings: Findings) -> str:
    """Returns the page of a scene with a title, and with the findings in one corner."""
    caption = (
        f'<style>{_CAPTION_STYLE}</style><details id="caption" open>'
        f"{_text('summary', title)}{_findings(findings)}</details>"
    )
    head, _, tail = _titled(scene, title).rpartition("</body>")
    return f"{head}{caption}</body>{tail}"


def _curves(index: RunIndex, findings: Findings) -> Iterator[str]:
    def place(step: int) -> float:
        return step if (count := progress.train_step_at(index, step)) is None else count

    def order(name: str) -> int:
        starts = "reward", "episodes/", LEARNER, REWARD_TERMS, ""
        return next(rank for rank, start in enumerate(starts) if name.startswith(start))

    names = sorted(index.curve_names, key=order)
    steps, named = np.array([place(step) for step in index.steps.tolist()]), {}
    for name in names[:_MAX_CURVES]:
        is_kept = [name in point.curves for point in index.points]
        named[name] = plots.RunCurve(steps[is_kept], index.curve(name)[is_kept])
    marks = {
        number: place(step)
        for number, each in enumerate(_alarms(findings), 1)
        if (step := each["values"].get("since_step", each["step"])) is not None
    }
    unit = re.sub(r" [\d,]+", "", progress.when(index, index.points[-1].step))
    yield plots.curves(named, unit, marks) if named else ""
    text = "A line is the median over the envs, and its band reaches from the 5th to the 95th "
    text += "percentile. A red line is where the finding with that number begins."
    text += f" Of {len(names)} curves, these are the first." * (len(names) > _MAX_CURVES)
    yield _text("p", text, "small")


def _scenes(shown: Iterable[Shown], folder: str) -> str:
    """Returns frames that play some envs in 3D, or else says how to get them."""
    if not has_3d():
        text = (
            "The clips are not shown in 3D, because that needs the full batchstudio with its html "
            f"extra. From there, this adds them: batchstudio render {folder} --out page.html"
        )
        return _text("p", text)
    from batchstudio.overlays.registry import Choice
    from batchstudio.rendering import page
    from batchstudio.rendering.footprint import Footprint

    listed = list(shown)
    # On one terrain, envs of different trials would stand in each other, or far apart.
    is_shared = listed and Footprint.of(listed[0].history.store.origin.models.nominal).is_shared
    found = []
    for group in [[each] for each in listed[:_MAX_SCENES]] if is_shared else filter(None, [listed]):
        dt = group[0].history.dt
        count = min(max(len(each.history.steps) for each in group), round(_MAX_SECONDS / dt))
        stride = -(-count // _MAX_FRAMES)
        labels = [each.label for each in group]
        scene = page.as_html(
            _frames(group, count, stride), Choice.parse(["command"]), stride * dt, labels
        )
        source = html.escape(_titled(scene, ", ".join(labels)))
        found.append(f'<iframe title="Clips in 3D" loading="lazy" srcdoc="{source}"></iframe>')
    return "".join(found)


def _frames(group: Sequence[Shown], count: int, stride: int) -> Iterator[list[Frame]]:
    """Yields each env's last steps. One that has fewer keeps its last pose."""
    own = [each.history.steps[-count:] for each in group]
    with long_jobs.counting("Drawing the clips", count) as advance:
        for row in (*range(0, count - 1, stride), count - 1):
            pairs = zip(group, own, strict=True)
            yield [e.history.frame(e.env, steps[min(row, len(steps) - 1)]) for e, steps in pairs]
            advance(stride)


def _titled(scene: str, title: str) -> str:
    return scene.replace("<title>Viser</title>", _text("title", title), 1)


def _alarms(findings: Findings) -> Findings:
    return [each for each in findings if each["severity"] != NOTE]


def _findings(findings: Findings) -> str:
    def items(some: Iterable[Mapping[str, Any]]) -> str:
        found = []
        for each in some:
            place = "".join(
                f", {key} {each[key]:,}" for key in ("env", "step") if each[key] is not None
            )
            heading = _text("b", f"{each['title']} ({each['severity']}{place}).", each["severity"])
            found.append(f"<li>{heading} {_escaped(each['text'])}</li>")
        return "".join(found)

    alarms, notes = _alarms(findings), [each for each in findings if each["severity"] == NOTE]
    text = f"<ol>{items(alarms)}</ol>" if alarms else "<p>There is no fault or warning.</p>"
    folded = f"<details><summary>Notes ({len(notes)})</summary><ul>{items(notes)}</ul></details>"
    return text + folded * bool(notes)


def _table(table: Table) -> str:
    rows = (
        f"<tr>{''.join(_text('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(table.rows)
    )
    caption = _text("p", table.caption, "small") * bool(table.caption)
    return f"{_text('h2', table.title)}<table>{''.join(rows)}</table>{caption}"


def _document(title: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_text('title', title)}<style>{_STYLE}</style></head><body>\n{_text('h1', title)}\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _text(tag: str, text: str, kind: str = "") -> str:
    attribute = f' class="{_escaped(kind)}"' * bool(kind)
    return f"<{tag}{attribute}>{_escaped(text)}</{tag}>"


def _escaped(text: str) -> str:
    return html.escape(errors.printable(str(text)))
