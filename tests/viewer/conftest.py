import pathlib

import pytest

from tests.support.windowless import Windowless


@pytest.fixture
def show():
    """Opens a source in a window with no renderer."""
    opened = []

    def open_(source, plugins=()):
        opened.append(Windowless(source, plugins))
        return opened[-1]

    yield open_
    for window in opened:
        window.close()
    (pathlib.Path.home() / ".mujoco.ini").unlink(missing_ok=True)
