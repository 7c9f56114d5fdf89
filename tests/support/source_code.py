"""The project's own code, read as text, so that no optional framework has to be imported."""

import ast
import functools
import re

from tests.support.running import ROOT

PACKAGE = ROOT / "batchstudio"


def modules():
    """Yields the dotted name and the syntax tree of each module of the package."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), ast.parse(path.read_bytes())


@functools.cache
def classes():
    """Returns, for each name of a class, the modules that define one of that name."""
    found = {}
    for module, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                found.setdefault(node.name, []).append(module)
    return found


@functools.cache
def files():
    folders = (PACKAGE, *(ROOT / name for name in ("tests", "examples", "docs", "packaging")))
    return [path for folder in folders for path in folder.rglob("*")]


@functools.cache
def words():
    """Returns every word in the package, the examples and the code that the tests share."""
    folders = PACKAGE, ROOT / "examples", ROOT / "tests" / "support"
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    return {word for path in paths for word in re.findall(r"\w+", path.read_text())}
