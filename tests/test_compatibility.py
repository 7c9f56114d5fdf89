"""Everything that a released version made public is still there, and is called the same way.

`released.json` was written from the first release by `python -m tests.test_compatibility`. Write it
again only at a release, and only when this test passes.
"""

import dataclasses
import functools
import inspect
import json
import pathlib

import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.cli import arguments

FILE = pathlib.Path(__file__).with_name("released.json")
PROTOCOLS = ("__enter__", "__exit__", "_repr_html_")


def parameters(function):
    """Returns each parameter as `name kind` or `name kind default`."""
    described = []
    for each in inspect.signature(function).parameters.values():
        default = "" if each.default is each.empty else f" {each.default!r}"
        described.append(f"{each.name} {each.kind.name.lower()}{default}")
    return described


def public_names():
    """Returns every public function, class and member. What is not called has no parameters."""
    found = {}

    def add(name, value):
        is_called = inspect.isfunction(value) or (
            inspect.isclass(value) and not issubclass(value, Exception)
        )
        # Users get these from a `Simulation` or a `History`, and never construct them.
        found[name] = parameters(value) if is_called and name not in ("History", "Frame") else None
        if inspect.isclass(value):
            fields = (
                [each.name for each in dataclasses.fields(value)]
                if dataclasses.is_dataclass(value)
                else []
            )
            for member in [*vars(value), *fields]:
                if not member.startswith("_") or member in PROTOCOLS:
                    add(f"{name}.{member}", getattr(value, member, None))

    for name in bs.__all__:
        add(name, getattr(bs, name))
    for name in bs.overlays.__all__:
        add(f"overlays.{name}", getattr(bs.overlays, name))
    return found


def flags():
    """Returns how many values each flag or positional argument of each command takes."""
    found = {}
    for command, module in cli._COMMANDS.items():
        parser = arguments.Parser(command, dict.fromkeys(cli._COMMANDS, ""))
        module.add_options(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                found[f"{command} {flag}"] = str(action.nargs)
    return found


@functools.cache
def released():
    return json.loads(FILE.read_text())


def breaks(old, new):
    """Returns why a call that suited the old parameters may not suit the new, if it may not."""
    positional = [each for each in old if "positional" in each.split()[1]]
    if new[: len(positional)] != positional:
        return "the positional parameters have changed"
    if missing := [each for each in old if each not in new]:
        return f"{missing} are gone or have changed"
    if required := [
        each for each in new if each not in old and len(each.split()) < 3 and " var_" not in each
    ]:
        return f"{required} are new and have no default"
    return None


def test_every_released_name_takes_the_same_arguments():
    now, names = public_names(), released()["names"]
    assert names.keys() - now.keys() == set()
    broken = {name: breaks(old, now[name] or []) for name, old in names.items() if old is not None}
    assert {name: why for name, why in broken.items() if why} == {}


def test_every_released_command_takes_the_same_flags():
    assert released()["flags"].items() - flags().items() == set()


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, False),
        (lambda b, a=1, *, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_a_change_of_parameters_is_told_from_an_addition(new, is_broken):
    assert bool(breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(new))) == is_broken


if __name__ == "__main__":
    sections = {"names": public_names(), "flags": flags()}
    lines = {
        title: ",\n".join(
            f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()
        )
        for title, entries in sections.items()
    }
    body = ",\n".join(f'  "{title}": {{\n{text}\n  }}' for title, text in lines.items())
    FILE.write_text(f"{{\n{body}\n}}\n")
