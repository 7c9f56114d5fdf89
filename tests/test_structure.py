"""The package's rules that neither Ruff nor import-linter can check."""

import pydoc
import subprocess
import sys

import batchstudio as bs
from tests.support import source_code


def test_no_two_classes_share_a_name():
    classes = source_code.classes()
    assert classes["Error"] == ["batchstudio.errors"]
    assert {name: modules for name, modules in classes.items() if len(modules) > 1} == {}


def test_dir_help_and_a_star_import_show_every_public_name():
    imported = {}
    exec("from batchstudio import *", imported)
    assert {"Simulation", "Probe", "open", "overlays"} < set(dir(bs))
    assert imported.keys() - {"__builtins__"} == set(dir(bs))
    text = pydoc.plain(pydoc.render_doc(bs))
    for name in dir(bs):
        assert imported[name].__name__.rpartition(".")[2] == name
        assert name in text


def test_listing_the_public_names_loads_none_of_them():
    script = (
        "import sys, batchstudio; dir(batchstudio); print({'numpy', 'mujoco'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
