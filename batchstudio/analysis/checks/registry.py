"""`Finding`, one thing that `explain` has to say."""

from typing import NamedTuple

from batchstudio import errors


class Finding(NamedTuple):
    """One thing that is wrong, with the env and the step that show it.

    Attributes:
        kind: `not_finite`, `dropped`, `saturation`, `joint_limit`, `penetration`, `chatter`,
            `termination`, `reward_term` or `cause`. A run also has `dip` and `incident`.
        env: The env's index in the whole batch.
        step: The step.
        channel: The recorded or derived channel to look at, or None if no channel shows it.
        component: A name in that channel where there is one, else an index. None is all of it.
        text: What was found, with its numbers, and what to try.
    """

    kind: str
    env: int
    step: int
    channel: str | None
    component: str | int | None
    text: str

    def __str__(self) -> str:
        return errors.printable(self.text)


def counted(count: int, noun: str) -> str:
    """Returns words such as `1 env` or `1,024 envs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
