"""The list of cases, and the program that plays one. Like the script, it has no batchstudio.

`python -m tests.deployments.cases HALF NAME CACHE CALLS` is what a user's `deploy.py` would be.
"""

import dataclasses
import importlib
import pathlib
import re
import sys

# Each half's files lie beside this one, and have a `CASES = Cases(HALF)`.
_FILES = {"tune": ("tune", "tune_observations", "tune_actions"), "held": ("held",)}
HALVES = tuple(_FILES)


@dataclasses.dataclass(frozen=True)
class Case:
    """One script.

    Attributes:
        half: The half that it belongs to.
        script: A subclass of `Quadruped` or `Go1`.
        naming: Regular expressions, each of which the first finding's text must contain, in any
            case. A correct script has none.
    """

    half: str
    script: type
    naming: tuple[str, ...] = ()

    @property
    def name(self):
        return re.sub(r"(?<!^)(?=[A-Z])", "_", self.script.__name__).lower()

    @property
    def spoiled(self):
        """The nearest correct script among its bases."""
        known = [case for half in ("tune", self.half) for case in listed(half) if not case.naming]
        return next(case for base in self.script.__mro__ for case in known if case.script is base)


class Cases(list):
    """The cases of one file. Its methods decorate classes."""

    def __init__(self, half):
        super().__init__()
        self.half = half

    def correct(self, script):
        self.append(Case(self.half, script))
        return script

    def mistake(self, *naming):
        """Adds a subclass of a correct script."""

        def add(script):
            self.append(Case(self.half, script, naming))
            return script

        return add


def listed(half):
    modules = [importlib.import_module(f"tests.deployments.{name}") for name in _FILES[half]]
    return [case for module in modules for case in module.CASES]


if __name__ == "__main__":
    half, name, cache, calls = sys.argv[1:]
    (script,) = (case.script for case in listed(half) if case.name == name)
    script(pathlib.Path(cache) / script.robot).run(int(calls))
