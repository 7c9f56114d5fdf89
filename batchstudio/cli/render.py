"""`batchstudio render`."""

import argparse
import re

from batchstudio.cli import arguments

SUMMARY = "Write pictures, a video, a 3D page, depth or masks of a recording, with no display."


def add_options(parser: arguments.Parser) -> None:
    arguments.add_source(parser)
    arguments.add_output(
        parser, "FILE", ".png, .mp4, .gif, .html, or .npy for exact values", "the first"
    )
    add = parser.add_argument
    add("--steps", type=_steps, metavar="A:B[:STRIDE]", help="B is left out (default: all)")
    add("--mode", default="rgb", metavar="rgb|depth|instance|semantic", help="default: rgb")
    add("--overlays", default="", metavar="A,B", help="names, and any SETTING=VALUE")
    add("--camera", metavar="NAME", help="one of the model's (default: follow the robot)")
    add("--size", type=_size, default=(640, 480), metavar="WxH", help="default: 640x480")


def run(parsed: argparse.Namespace) -> None:
    history = arguments.source(parsed)
    from batchstudio.api import rendering

    steps = parsed.steps
    if steps is not None:
        first, end = history.steps.start, history.steps.stop
        start = first if steps.start is None else steps.start
        stop = end if steps.stop is None else steps.stop
        steps = range(start, stop, steps.step)
    given = {name: getattr(parsed, name) for name in ("envs", "mode", "overlays", "camera", "size")}
    with arguments.sigterm_as_interrupt():
        rendering.render(history, parsed.out, steps=steps, force=parsed.force, **given)


def _steps(text: str) -> slice:
    match = re.fullmatch(r"(\d+)|(\d*):(\d*)(?::([1-9]\d*))?", text.replace(" ", ""))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step nor A:B")
    one, start, stop, stride = (int(part) if part else None for part in match.groups())
    return slice(start, stop, stride or 1) if one is None else slice(one, one + 1, 1)


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[x\N{MULTIPLICATION SIGN}](\d+)", text.lower().replace(" ", ""))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not WxH, such as 640x480")
    return int(match[1]), int(match[2])
