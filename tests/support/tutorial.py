"""A reader of docs/tutorial.md, who runs its commands and makes its edits."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from batchstudio import cli
from tests.support.doc_checker import BLOCK
from tests.support.running import ROOT, WITHOUT_WARP


class Chapter:
    """One chapter's blocks, and a folder with a copy of the examples to follow it in.

    Attributes:
        commands: The words of each command, in order.
        printed: The blocks of output.
        edit: The line to take out of the example, and the one to put in its place.
    """

    def __init__(self, number, folder=None):
        self.text = (ROOT / "docs" / "tutorial.md").read_text().split("\n## Chapter ")[number]
        blocks = BLOCK.findall(self.text)

        def lines(wanted):
            return [line for kind, code in blocks if kind == wanted for line in code.splitlines()]

        self.commands = [shlex.split(line) for line in lines("sh")]
        self.printed = [code for kind, code in blocks if not kind]
        self.edit = tuple(line[1:] for line in lines("diff"))
        self.folder = folder
        if folder is not None:
            shutil.copytree(ROOT / "examples", folder / "examples")
            (folder / "batchstudio").symlink_to(ROOT / "batchstudio")

    def mend(self):
        """Makes the edit in the example that the chapter links to, and returns that file."""
        (name,) = set(re.findall(r"\]\(\.\./(examples/\w+\.py)\)", self.text))
        file, (old, new) = self.folder / name, self.edit
        assert file.read_text().count(f"\n{old}\n") == 1
        file.write_text(file.read_text().replace(old, new))
        return file

    def run(self, words):
        """Runs a command in a process of its own. Returns its exit status and all that it printed."""
        programs = {
            "python": [sys.executable],
            "batchstudio": [sys.executable, "-m", "batchstudio"],
        }
        done = subprocess.run(
            [part for word in words for part in programs.get(word, [word])],
            cwd=self.folder,
            env=os.environ | WITHOUT_WARP,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout


def call(words):
    """Runs a `batchstudio` command in this process, which is quicker, and returns its exit status."""
    assert words[0] == "batchstudio"
    return cli.main(words[1:])


def without_numbers(text):
    """Returns a text as it is on any machine, where envs, steps and line breaks may differ."""
    return " ".join(re.sub(r"\d+([,.]\d+)*", "N", text).split())
