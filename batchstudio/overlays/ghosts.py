"""The `ghost` overlay, and the colours that tell two histories apart, in scenes and in plots."""

from batchstudio.base import validation
from batchstudio.history.base_history import Frame
from batchstudio.history.schema import channels, state
from batchstudio.overlays import poses
from batchstudio.overlays.canvas import Canvas

# The blue and the orange of Okabe and Ito, which colour-blind people can tell apart.
OWN, OTHER = (40 / 255, 150 / 255, 240 / 255), (230 / 255, 159 / 255, 0.0)
GHOST = (0.6, 0.85, 1.0)
"""The colour of a ghost that is from the env's own rows."""


def ghost(frame: Frame, canvas: Canvas) -> None:
    """Draws the env as it was `ghost_seconds` ago, or in the pose that `ghost_channel` gives.

    In a branch, the ghost is the original env at the same time. In a comparison, it is the env of
    the second history.
    """
    row, settings = frame.channels, canvas.settings
    if name := settings.ghost_channel:
        validation.names_among("channel with a pose:", [name], poses.pose_channels(frame.history))
        poses.draw_pose(frame, canvas, row | {"qpos": row[name]}, GHOST, name)
    elif channels.GHOST + "qpos" in row:
        pose = {part: row.get(channels.GHOST + part, row[part]) for part in state.POSE}
        _paint_own(frame, canvas, frame.origin.sides[0])
        poses.draw_pose(frame, canvas, pose, OTHER, frame.origin.sides[1])
    elif frame.history.store.is_branch:
        if channels.ORIGINAL_QPOS in row:
            pose = row | {"qpos": row[channels.ORIGINAL_QPOS]}
        else:
            pose = frame.parent and frame.parent.channels_after(frame.step * frame.history.dt)
        _paint_own(frame, canvas, "the branch")
        if pose is None:
            canvas.note("There is no ghost, since the original's rows have ended.")
        else:
            poses.draw_pose(frame, canvas, pose, OTHER, "the original")
    else:
        step = frame.step - round(settings.ghost_seconds / frame.history.dt)
        when = f"{settings.ghost_seconds:.2g} s earlier"
        if earlier := poses.earlier_rows(frame, range(step, step + 1)):
            poses.draw_pose(frame, canvas, earlier[0].pose, GHOST, when)
        else:
            canvas.note(f"There is no ghost, since this episode has no row {when}.")


def _paint_own(frame: Frame, canvas: Canvas, name: str) -> None:
    """Paints the env as its plots do. In its own colours, it might look like the other side."""
    canvas.recolour(poses.moving_geoms(frame.model), (*OWN, 1.0))
    canvas.label(name, OWN)
