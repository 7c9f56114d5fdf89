"""`batchstudio doctor`."""

import argparse
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator

from batchstudio import errors
from batchstudio.base import machine
from batchstudio.cli import output

SUMMARY = "Say what this machine can run, and how to mend what it cannot."

_Result = tuple[str, str, str]
"""What was checked, what was found, and the command that fixes it ("" if nothing is wrong)."""


def run(_: argparse.Namespace) -> output.Printout:
    own = _ring_libraries() if machine.has_only_probe() else (*_device(), *_packages(), *_opengl())
    results, lines = [], []
    for what, found, fix in (*_install(), *_versions(), *own, *_trainers()):
        results.append({"what": what, "ok": not fix, "found": found, "fix": fix or None})
        lines.append(f"{'gap' if fix else 'ok':5}{what:14}{found}")
        if fix:
            lines.append(f"{'':19}To mend it: {fix}")
    return output.Printout(results, "\n".join(lines))


def _install() -> Iterator[_Result]:
    full, light = machine.version_of(machine.FULL), machine.version_of(machine.LIGHT)
    if full and light:
        # Removing either one deletes files of the other.
        fix = f"pip uninstall {machine.FULL} {machine.LIGHT}, and install one of them again"
        yield "install", f"both {machine.FULL} and {machine.LIGHT}, which share their files", fix
    elif light:
        yield "install", f"{machine.LIGHT} {light}, which records, and has no viewer", ""
        yield "viewer", f"in another environment: {machine.GET_THE_VIEWER}", ""
    else:
        yield "install", f"{machine.FULL} {full}, with the probe and the viewer", ""


def _versions() -> Iterator[_Result]:
    """Checks each dependency against the versions that the installed distribution asks for."""
    from packaging.requirements import Requirement

    distribution = machine.LIGHT if machine.has_only_probe() else machine.FULL
    found, all_fit = [], True
    requirements = importlib.metadata.requires(distribution) or []
    if distribution == machine.LIGHT:
        # The probe leaves it to the trainer to install MuJoCo, under either of its names.
        name = "mujoco-core" if machine.version_of("mujoco-core") else "mujoco"
        requirements.insert(0, f"{name}>=3.3,<4.3")
    for text in requirements:
        needed = Requirement(text)
        if needed.marker is not None:
            continue
        version = machine.version_of(needed.name)
        if version is None or not needed.specifier.contains(version, prereleases=True):
            all_fit = False
            problem = f"{needed.name} {version or 'is missing'}, but {distribution} needs {needed}"
            yield "versions", problem, f"pip install '{needed}'"
        elif needed.name in ("mujoco", "mujoco-core", "numpy"):
            found.append(f"{needed.name} {version}")
    if all_fit:
        yield "versions", f"{', '.join(found)} and the other dependencies fit", ""


def _ring_libraries() -> Iterator[_Result]:
    """Says which libraries can keep a ring. It loads none, since they would take a GPU."""
    versions = {name: machine.version_of(name) for name in ("torch", "jax", "numpy")}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    yield "arrays", f"the ring can be kept in {listed}", ""


def _device() -> Iterator[_Result]:
    import jax

    from batchstudio.history.ring import jax_devices

    kind = jax.local_devices()[0].device_kind
    free = machine.size_text(jax_devices.free_bytes())
    found = f"JAX {jax.__version__} runs on {kind}, with {free} free"
    card, fix = jax_devices.idle_card() or ("", "")
    yield "device", f"{found}. It does not use the {card}" if card else found, fix


def _packages() -> Iterator[_Result]:
    for what, extra, packages in (
        ("backend mjx", "", {"mujoco.mjx": "mujoco-mjx"}),
        ("backend warp", "warp", {"warp": "warp-lang"}),
        ("Playground", "playground", {"mujoco_playground": "playground"}),
        ("checkpoints", "playground", {"brax": "brax", "orbax": "orbax-checkpoint"}),
    ):
        if not all(importlib.util.find_spec(module) for module in packages):
            yield what, "not installed", errors.install_command(extra)
        elif extra == "warp" and (fault := _warp_fault()):
            yield what, *fault
        else:
            versions = [f"{name} {importlib.metadata.version(name)}" for name in packages.values()]
            yield what, ", ".join(versions), ""


def _warp_fault() -> tuple[str, str] | None:
    """Returns why the installed Warp cannot step and how to fix that, or None if it can."""
    from batchstudio.steppers.engines import backends

    installed = importlib.metadata.version("warp-lang")
    needs = " ".join(importlib.metadata.requires("mujoco-mjx") or ())
    pin = re.search(r"warp-lang==([\w.]+)", needs)
    if pin and pin[1] != installed:
        cause = f"warp-lang {installed}, but MJX is made for {pin[1]}"
        return cause, errors.install_command("warp")
    try:
        backends.named("warp")
    except errors.Error as error:
        cause, _, fix = str(error).rpartition(". ")
        return cause, fix
    return None


def _opengl() -> Iterator[_Result]:
    from batchstudio.viewer.hosts import opengl

    found = opengl.probe()
    if opengl.is_macos():
        yield "OpenGL", f"the window is served as a web page, since {opengl.MAIN_THREAD_ONLY}", ""
    elif found is None:
        tunnel = "ssh -L 8080:localhost:8080 <this machine>, from the one with your browser"
        yield "OpenGL", "no display, so the window is served as a web page", tunnel
    elif not found.renderer:
        yield "OpenGL", "the display has none", "sudo apt install libgl1 libglx-mesa0"
    elif found.software:
        slow = f"{found.renderer} is software, so the lite window opens in place of Studio's"
        yield "OpenGL", slow, "batchstudio --viewer web, with a browser on a machine with a GPU"
    else:
        yield "OpenGL", f"{found.renderer}, {found.version}", ""


def _trainers() -> Iterator[_Result]:
    from batchstudio.link import address

    names = ", ".join(address.running()) or "none"
    yield "trainers", f"{names} running, with sockets in {address.folder()}", ""
