"""Every name, keyword, flag, path and link that the docs show exists.

`test_examples.py` runs their code.
"""

import pytest

from tests.support import doc_checker
from tests.support.running import PAGES


def block(language, code):
    return f"```{language}\n{code}\n```\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_exists(page):
    assert doc_checker.mistakes(page.read_text(), page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_whole_program_is_marked_to_be_run(page):
    blocks = doc_checker.BLOCK.findall(page.read_text())
    fragments = [code for language, code in blocks if language == "py"]
    assert [code for code in fragments if "bs.Simulation(" in code] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    paths = (page.relative_to(readme.parent) for page in others)
    assert [path for path in paths if f"]({path})" not in readme.read_text()] == []


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (block("py", "bs.{}(model)"), "Probe", "Sonde"),
        (block("py", "train(env, wrap=bs.Probe(model, {}=1), ...)"), "log_every", "log_each"),
        (block("py", "bs.watch(env, {}='folder')"), "incidents", "accidents"),
        (block("py", "mine = bs.open('ppo')\nmine.frame(0).{}"), "data", "datum"),
        (block("python", "sim.history.rank('reward', {}=3)"), "k", "top"),
        (block("python", "from batchstudio.overlays import {}"), "Canvas", "Easel"),
        (block("sh", "batchstudio record {} 5 --out a"), "--steps", "--stops"),
        (block("sh", "ssh a \\\n  && batchstudio {} a.sock"), "attach", "detach"),
        (block("sh", "batchstudio --num-envs {}"), "4", "many"),
        (block("sh", "batchstudio info a   # or {}"), "--json", "--force"),
        (block("sh", "python examples/{}.py"), "own_task", "no_task"),
        ("| `{} N` | How many. |", "--num-envs", "--env-count"),
        ("Use `batchstudio replay A {} B`.", "--ghost", "--steps"),
        ("Use `batchstudio {}`.", "doctor", "nurse"),
        ("It raises `bs.{}`.", "Error", "errors"),
        ("It returns a `{}`.", "Frame", "FrameOfOld"),
        ("See `History.{}`.", "rank", "sort"),
        ("See `probe.{}`.", "name", "title"),
        ("Call `history.save(path, {}=[3])`.", "envs", "worlds"),
        ("| `rank(channel, {}=)` | Sorts. |", "order", "direction"),
        ("| `{}(step)` | Goes back. |", "rewind", "wind_backwards"),
        ("Give `{}=`.", "log_limit", "limit"),
        ("It is in `{}.py`.", "cli/arguments", "cli/options"),
        ("It is in `viewer/{}`.", "panels", "panes"),
        ("See [this]({}.md).", "tasks", "chores"),
        ("See [this](reference/python.md#{}).", "simulation", "emulation"),
    ],
)
def test_a_planted_mistake_is_found(text, right, wrong):
    assert doc_checker.mistakes(text.format(right)) == []
    (mistake,) = doc_checker.mistakes(text.format(wrong))
    assert wrong in mistake
