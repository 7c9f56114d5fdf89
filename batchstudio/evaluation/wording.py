"""Puts a report into sentences and tables, for the terminal and for the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from batchstudio.analysis.checks.registry import NOTE
from batchstudio.analysis.wording import counted, filled, joined, listed

Data = Mapping[str, Any]

# A policy relies on a term if it loses this share of its reward without it.
_RELIES = 0.1
_SATURATED = 0.1
SPEED_UNITS = {"forward": "m/s", "left": "m/s", "turn": "rad/s"}


class Table(NamedTuple):
    """Some cells as text. The first row has the headings."""

    title: str
    rows: Sequence[Sequence[str]]
    caption: str = ""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows]
        return "\n".join([self.title, *lines, *filled(self.caption, "  ").splitlines()])


def number(value: float | None, unit: str = "") -> str:
    """Returns three digits, with no exponent for a usual size. A report has None for NaN."""
    if value is None:
        return "unknown"
    text = f"{value:z,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:z.3g}"
    return (
        f"{text}{unit}" if unit.startswith("\N{MULTIPLICATION SIGN}") else f"{text} {unit}".strip()
    )


def share(value: float | None) -> str:
    return "unknown" if value is None else f"{value:z.{int(0.0005 < abs(value) < 0.095)}%}"


def alarms(data: Data) -> list[Data]:
    return [each for each in data["findings"] if each["severity"] != NOTE]


def verdict(data: Data) -> str:
    """Returns a few sentences with what matters most."""
    return " ".join([*_on_checkpoints(data), *_on_skill(data), *_on_limits(data), *_on_rest(data)])


def _on_checkpoints(data: Data) -> Iterator[str]:
    if choice := data.get("checkpoints"):
        chance = "beyond chance" if choice["is_beyond_chance"] else "small enough to be chance"
        yield (
            f"Of {len(choice['tried'])} checkpoints, {choice['best']} is the best, and its lead "
            f"over {choice['runner_up']} is {chance}."
        )


def _on_skill(data: Data) -> Iterator[str]:
    count = data["num_envs"]
    text = (
        f"Under the task's own conditions, {round(data['failure_rate'] * count):,} of "
        f"{counted(count, 'env')} fail within {number(data['seconds'], 's')}"
    )
    if "success_rate" in data:
        text += f", and {share(data['success_rate'])} succeed"
    yield f"{text}."
    if data.get("beats_idling") is False:
        yield "It does no better than actions of 0 do."
    if tracking := data.get("tracking"):
        gains = [f"{share(each['gain'])} for {axis}" for axis, each in tracking.items()]
        yield f"Of the commanded speed, it reaches {joined(gains)}."


def _on_limits(data: Data) -> Iterator[str]:
    limits = data.get("limits", {}).values()
    if limits and data["is_failing_already"]:
        yield "It does so badly there that its limits say little."
        return
    if limits and not data["can_fail"]:
        yield "The task ended no episode, so no trial could show a failure, and no limit is known."
        return
    if broken := [each for each in limits if each["fails"] is not None]:
        places = [f"{each['label']} {number(each['fails'], each['unit'])}" for each in broken]
        yield f"It starts to fail at: {'; '.join(places)}."
    if inside := [each["label"] for each in broken if is_inside_training(each)]:
        yield f"For {joined(inside)}, that is inside the range of its training."
    if lasting := [each["label"] for each in limits if each["fails"] is None]:
        yield f"It survives every value that was tried of: {'; '.join(lasting)}."


def _on_rest(data: Data) -> Iterator[str]:
    losses = data.get("relies_on", {})
    if needed := [name for name, loss in losses.items() if loss >= _RELIES]:
        yield f"It relies most on {listed(needed)}."
    if speed := next((name for name in needed if "lin_vel" in name or "linvel" in name), None):
        yield f"A real robot has no sensor for {speed}, so it will need an estimate of that."
    loads = data.get("actuators", {})
    if strained := [name for name, each in loads.items() if each["saturated"] >= _SATURATED]:
        yield f"The force is often at its limit in {listed(strained)}."
    if found := alarms(data):
        yield f"Also found: {'; '.join(dict.fromkeys(each['title'] for each in found))}."


def is_inside_training(limit: Data) -> bool:
    low, high = limit["trained"] or (1, 0)
    return limit["fails"] is not None and low < high and low <= limit["fails"] <= high


def tables(data: Data) -> dict[str, Table]:
    """Returns the tables that a report has data for, by the keys of those data."""
    found = {"failure_rate": _skill(data)}
    if choice := data.get("checkpoints"):
        keys = [key for key in _MEASURES if key in choice["tried"][0]]
        rows = [[e["name"], *(_MEASURES[k][1](e[k]) for k in keys)] for e in choice["tried"]]
        found["checkpoints"] = Table(
            "Checkpoints", [["checkpoint", *(_MEASURES[key][0] for key in keys)], *rows]
        )
    for key, title, first, columns in (
        ("tracking", "Tracking", "command", {"gain": "gain", "rmse": "RMS error"}),
        ("feet", "Feet", "foot", _OF_FEET),
        ("actuators", "Actuators", "actuator", _OF_ACTUATORS),
    ):
        rows = [
            [name, *(_cell(column, each[column], name) for column in columns)]
            for name, each in data.get(key, {}).items()
        ]
        if rows:
            found[key] = Table(title, [[first, *columns.values()], *rows], _CAPTIONS[key])
    if data.get("limits"):
        found["limits"] = _limits(data)
    if losses := data.get("relies_on"):
        rows = [[name, share(loss)] for name, loss in losses.items()]
        caption = "Each term of the observation was frozen at its mean in turn."
        found["relies_on"] = Table("What it relies on", [["term", "reward lost"], *rows], caption)
    return found


_MEASURES = {
    "failure_rate": ("failures", share),
    "success_rate": ("successes", share),
    "mean_reward": ("reward in a step", number),
    "mean_return": ("return", number),
}
_OF_FEET = {"duty": "duty", "clearance": "clearance", "slip": "slip", "peak_force": "peak force"}
_OF_ACTUATORS = {"rms": "RMS", "peak": "peak", "saturated": "at its limit"}
_UNITS = {"clearance": "m", "slip": "m/s", "peak_force": "N"}
_CAPTIONS = {
    "tracking": "A gain of 1 is perfect. The error is that of the mean speed over 0.8 s.",
    "feet": "These are medians over strides in which the robot moves undisturbed.",
    "actuators": "The forces are in the actuators' own units, which for a hinge are usually N m.",
}


def _cell(column: str, value: float | None, name: str) -> str:
    if column in ("duty", "saturated"):
        return share(value)
    return number(value, SPEED_UNITS[name] if column == "rmse" else _UNITS.get(column, ""))


def _skill(data: Data) -> Table:
    rows = [
        [heading, form(data[key]), _between(form, *data["intervals"][key])]
        for key, (heading, form) in _MEASURES.items()
        if key in data
    ]
    if "power" in data:
        rows.append(["power", number(data["power"], "W"), ""])
    return Table("How well it does", [["", "mean", "95% interval"], *rows])


def _between(form: Callable[[float], str], low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{form(low)} to {form(high)}"


def _limits(data: Data) -> Table:
    rows = [["condition", "holds at", "fails at", "how", "in training"]]
    nothing = "no value" if data["can_fail"] else "not known"
    for each in data["limits"].values():
        holds, fails, unit = each["holds"], each["fails"], each["unit"]
        ends = list(dict.fromkeys(number(end, unit) for end in each["trained"] or ()))
        rows.append(
            [
                each["label"],
                nothing if holds is None else number(holds, unit),
                nothing if fails is None else number(fails, unit),
                each["way"] or "",
                " to ".join(ends) or "not known",
            ]
        )
    caption = (
        f"Each value was tried with {counted(data['num_seeds'], 'env')} for "
        f"{number(data['trial_seconds'], 's')}, and fails if a quarter of them do. "
        f"{data['standard']}"
    )
    return Table("Where it breaks", rows, caption)


def as_text(data: Data) -> str:
    found = [f"{each['severity']}, {each['kind']}: {each['text']}" for each in alarms(data)]
    parts = [f"{data['policy']} in {data['task']}", filled(data["verdict"])]
    parts += [*map(str, tables(data).values()), *map(filled, [*found, *data["notes"]])]
    return "\n\n".join(parts)
