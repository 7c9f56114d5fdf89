"""Finds running trainers by their names, and opens them as histories. It loads no JAX."""

import contextlib
import itertools
import os
import pathlib
import time
from collections.abc import Callable, Mapping

import mujoco

from batchstudio import errors
from batchstudio.analysis.history import History
from batchstudio.analysis.lazy_pass import LazyPass
from batchstudio.base import validation
from batchstudio.history.origin import Origin
from batchstudio.history.schema import state
from batchstudio.history.store import JoinedStore
from batchstudio.link import address
from batchstudio.link.client import Client, GoneError, RemoteTrainer
from batchstudio.link.remote_store import RemoteStore, fetch_model, fetch_models

Sockets = Mapping[str, pathlib.Path]
"""The socket of each of a trainer's ranks, by its name."""

# A rank that is not read, and does not answer in this time, is left running.
_OTHER_RANK_SECONDS = 2.0
_POLL_SECONDS = 0.25
# A job's ranks make their probes at about the same time.
_RANKS_SECONDS = 1.0
_START_HINT = (
    "Start it with `batchstudio run -- COMMAND`, or give its script a batchstudio.Probe. If a "
    "scheduler has started it, go to the host that it has printed, and give the path of its socket."
)
_TUNNEL_HINT = (
    "Attach on the host that the trainer has printed. If the socket is forwarded, check the "
    "tunnel, and the path that the trainer has printed."
)


def attach(sockets: Sockets, model: mujoco.MjModel | None, timeout: float) -> History:
    """Returns a trainer's history. `model` replaces the trainer's own."""
    timeout = validation.not_negative("The timeout", timeout)
    clients = [_connect(name, path, timeout) for name, path in sockets.items()]
    clients.sort(key=lambda client: client.about["first_env"])
    model = model or fetch_model(clients[0])
    forward = LazyPass(clients[0].about["backend"])
    trainer = RemoteTrainer(clients, _other_ranks(clients[0], sockets))
    stores = []
    for client in clients:
        shapes = {name: tuple(shape) for name, (_, shape) in client.about["channels"].items()}
        models = fetch_models(client, state.checked_model(model, shapes))
        stores.append(RemoteStore(trainer, client, Origin.from_json(client.about, models, forward)))
    if len(stores) == 1:
        return History(stores[0], trainer)
    for before, after in itertools.pairwise(stores):
        pair = f"{before.client.name} and {after.client.name}"
        if before.client.about["job"] != after.client.about["job"]:
            raise errors.Error(
                f"{pair} belong to different jobs. Name one of them, or give each job's probes a "
                "name of their own."
            )
        if before.env_ids[-1] >= after.env_ids[0] or before.layout != after.layout:
            raise errors.Error(
                f"{pair} cannot be joined, because their envs overlap or their channels differ. "
                "Name one of them."
            )
    place = f"the trainer {address.without_rank(clients[0].name)}"
    return History(JoinedStore(stores, place), trainer)


def find(name: str | None) -> Sockets:
    """Returns the sockets, if any, of a trainer's name or path. None means the only trainer."""
    if name is not None and (found := _sockets_at(name, pathlib.Path(name).expanduser())):
        return found
    running = address.running()
    if name is not None:
        return address.ranks_of(name, running)
    if len({address.without_rank(each) for each in running}) > 1:
        raise errors.Error(f"Several trainers are running. Name one: {', '.join(running)}.")
    return running


def wait_for(name: str | None, say: Callable[[str], object]) -> Sockets:
    """Like `find`, but waits until there is such a trainer, and says so once.

    The name may be mistyped, so it also says which other trainers are running, or start meanwhile.
    """
    if found := find(name):
        return found
    what, hint = f"a trainer named {name!r}" if name else "a trainer", _START_HINT
    if name is not None and os.sep in name:
        what, hint = f"a socket at {name}", _TUNNEL_HINT
    say(f"Waiting for {what}. Ctrl-C ends this. {hint}")
    named: set[str] = set()
    while not (found := find(name)):
        others = {address.without_rank(each) for each in address.running()} if name else named
        if others - named and name not in others:
            say(f"Running now: {', '.join(sorted(others))}.{errors.suggestion(name, others)}")
            named |= others
        time.sleep(_POLL_SECONDS)
    time.sleep(_RANKS_SECONDS)
    return find(name) or found


def sockets_named(source: str | os.PathLike[str], path: pathlib.Path) -> Sockets:
    """Returns the sockets that `source` names, if any. A recording of that name has priority."""
    if found := _sockets_at(str(source), path):
        return found
    if not isinstance(source, str) or (path / "zarr.json").exists():
        return {}
    running = address.running()
    ranks = address.ranks_of(source, running)
    if not ranks and not (path.exists() or path.suffix == ".zarr" or os.sep in source):
        offer = f"{errors.suggestion(source, running)} Running now: {', '.join(running) or 'none'}."
        raise errors.Error(
            f"The recording {source} does not exist, and no trainer has that name.{offer}"
        )
    return ranks


def _sockets_at(given: str, path: pathlib.Path) -> Sockets:
    """Returns the socket at a path, or else those of its ranks, such as `x.0.sock` for `x.sock`."""
    if path.is_socket():
        return {given: path}
    return {str(each): each for each in address.rank_files(path)}


def _other_ranks(client: Client, sockets: Sockets) -> list[Client]:
    """Connects to the ranks of a client's job whose sockets lie beside `sockets`."""
    others: list[Client] = []
    if client.about["ranks"] > len(sockets):
        for path in set(address.job_files(sockets[client.name])) - set(sockets.values()):
            with contextlib.suppress(errors.Error):
                others.append(Client(path.stem, path, _OTHER_RANK_SECONDS))
    return [other for other in others if other.about["job"] == client.about["job"]]


def _connect(name: str, path: pathlib.Path, timeout: float) -> Client:
    try:
        return Client(name, path, timeout)
    except GoneError as error:
        if os.sep not in name:
            raise
        raise errors.Error(f"No trainer answers at {path}. {_TUNNEL_HINT}") from error
