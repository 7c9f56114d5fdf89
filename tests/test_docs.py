"""Every name, keyword, flag, path, link and message that the docs show exists.

`test_examples.py` runs their code.
"""

import ast
import re

import pytest

from tests.support import doc_checker, source_code
from tests.support.running import PAGES, ROOT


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


def texts_of_the_package():
    """Returns its strings, without docstrings. An f-string has `{}` for each value."""
    texts = []
    for _, tree in source_code.modules():
        nodes = list(ast.walk(tree))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            match node:
                case ast.Constant(str(text)) if node not in docstrings:
                    texts.append(text)
                case ast.JoinedStr(parts):
                    fixed = (p.value if isinstance(p, ast.Constant) else "{}" for p in parts)
                    texts.append("".join(map(str, fixed)))
    return texts


def messages_not_among(texts, page):
    """Returns what a page quotes in a heading or in a table's first column, and no text has.

    `...` stands for a part that varies. A dependency's message is told apart by its place: it is
    in the second column, after the name of its package.
    """
    places = re.findall(r"^(?:#+ .*|\|[^|]*)", page, re.MULTILINE)
    missing = []
    for message in re.findall(r"`([^`]+)`", "\n".join(places)):
        pattern = re.compile(".*".join(re.escape(part.strip()) for part in message.split("...")))
        if not any(map(pattern.search, texts)):
            missing.append(message)
    return missing


def test_the_source_has_each_message_that_troubleshooting_quotes():
    page, texts = (ROOT / "docs" / "troubleshooting.md").read_text(), texts_of_the_package()
    assert messages_not_among(texts, page) == []

    # Otherwise another layout of the page could leave nothing to check.
    assert len(messages_not_among([], page)) > 60
    reworded = [text.replace("is damaged", "is broken") for text in texts]
    assert messages_not_among(reworded, page) == ["is damaged"]
    # The first is only in a docstring, and the second has the parts of a message out of order.
    planted = "## `A flight recorder`\n| `Unknown task`, `to step ... Waiting for` | Wait. |"
    assert messages_not_among(texts, planted) == ["A flight recorder", "to step ... Waiting for"]
