"""Samples, counts and ranks the values of plain arrays."""

import numpy as np

from batchstudio.history.schema import state


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` of some values, evenly spaced, in their order."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def share(holds: np.ndarray, among: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """Returns in what share of some rows something holds, or 0 where there are no such rows."""
    among = np.broadcast_to(among, holds.shape)
    return (holds & among).sum(axis) / np.maximum(among.sum(axis), 1)


def highest(scores: np.ndarray) -> tuple[int, ...]:
    """Returns the index of the highest score."""
    return tuple(map(int, np.unravel_index(scores.argmax(), scores.shape)))


def run_lengths(holds: np.ndarray) -> np.ndarray:
    """Returns for how many steps in a row something has held, at each step of `[steps, ...]`."""
    counts = np.cumsum(holds, axis=0)
    return counts - np.maximum.accumulate(np.where(holds, 0, counts), axis=0)


def ranks(values: np.ndarray) -> np.ndarray:
    """Returns the rank of each of `[n]` values, between 0 and 1. Equal values share a rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[which] / len(values)


def standardised(values: np.ndarray) -> np.ndarray:
    """Gives columns a mean of 0 and a norm of 1, so that their dot products are correlations.

    A column that hardly varies becomes 0. A NaN or a huge value counts as 0.
    """
    values = np.where(np.abs(values) <= state.LIMIT, values, 0)
    centred = values - values.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    return centred / np.where(norms > 1e-5 * np.sqrt(len(values)), norms, np.inf)


def standardised_ranks(values: np.ndarray) -> np.ndarray:
    """Returns the same for the ranks within each column, to compute rank correlations."""
    return standardised(np.apply_along_axis(ranks, 0, values) if values.size else values)
