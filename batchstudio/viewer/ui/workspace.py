"""What the user has set up in the panels. It outlives a batch, so a branch or a clip keeps it."""

import dataclasses
import weakref
from typing import NamedTuple

from batchstudio.analysis.cross_check import CrossCheck
from batchstudio.history.store import Store
from batchstudio.viewer.panels.save_dialog import SaveDialog
from batchstudio.viewer.ui.question import LossDialog


class Picked(NamedTuple):
    """A channel, and the name of one of its components or None."""

    channel: str
    component: str | None = None


class Ranking(NamedTuple):
    """What the heat map shows, and how the envs are ordered.

    Attributes:
        reduce: How each env's steps are reduced to one value, or `now` for the cursor's step.
        highest: Whether the highest values are the worst.
        failures_first: Whether the envs that have failed come before all others.
    """

    picked: Picked
    reduce: str
    highest: bool
    failures_first: bool


class KeptCrossCheck(NamedTuple):
    """A cross-check, with the env and the store's revision that it is about."""

    found: CrossCheck
    env: int
    revision: int


@dataclasses.dataclass
class BranchSettings:
    """The values in the form that sets up a branch.

    Attributes:
        backend: The engine, or an empty string for the one that suits the source.
        use_others_values: Whether to set each parameter that stands out in the failing envs to
            its mean in the other envs.
    """

    num_envs: int = 64
    noise: str = "0.05"
    policy: str = ""
    task: str = ""
    options: str = ""
    backend: str = ""
    use_others_values: bool = False


@dataclasses.dataclass
class Workspace:
    """One window's choices. `plots` and `ranking` are None until the user has changed them.

    Attributes:
        is_close_up: Whether the selected env was shown alone when the last batch was left.
        grids: For each store that was left, the positions in its grid and the selected one.
    """

    plots: list[Picked] | None = None
    ranking: Ranking | None = None
    branch: BranchSettings = dataclasses.field(default_factory=BranchSettings)
    question: LossDialog = dataclasses.field(default_factory=LossDialog)
    saver: SaveDialog = dataclasses.field(default_factory=SaveDialog)
    is_close_up: bool = False
    grids: weakref.WeakKeyDictionary[Store, tuple[list[int], int]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    cross_checks: weakref.WeakKeyDictionary[Store, KeptCrossCheck] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
