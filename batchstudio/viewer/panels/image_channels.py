"""Turns a channel that holds an image, such as a policy's camera, into pixels."""

import numpy as np

_MIN_SIDE = 8
_DEPTHS = (1, 3, 4)
_MIN_SHOWN_SIDE = 256


def is_image(shape: tuple[int, ...]) -> bool:
    """Returns whether a shape is `[H, W]`, or has 1, 3 or 4 colours before or after those."""
    return _colours_last(np.broadcast_to(0, shape)) is not None


def pixels(*images: np.ndarray) -> np.ndarray:
    """Returns images of one shape side by side, as `[H, W, 3]` bytes.

    Bytes and values from 0 to 1 are shown as they are. Others, such as depths, are scaled from the
    least to the greatest of all. A value that is not finite is red. A small image is enlarged, so
    that it stays sharp.
    """
    image = np.hstack([each for each in map(_colours_last, images) if each is not None])
    image = np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
    if image.dtype != np.uint8:
        is_finite = np.isfinite(image).all(axis=2, keepdims=True)
        image = np.where(is_finite, image.astype(float), np.nan)
        low, high = (np.nanmin(image), np.nanmax(image)) if is_finite.any() else (0, 1)
        if low < 0 or high > 1:
            image = (image - low) / ((high - low) or 1)
        image = np.where(is_finite, np.round(255 * image), [255, 0, 0]).astype(np.uint8)
    factor = max(_MIN_SHOWN_SIDE // max(image.shape[:2]), 1)
    return image.repeat(factor, axis=0).repeat(factor, axis=1)


def _colours_last(values: np.ndarray) -> np.ndarray | None:
    image = np.atleast_3d(np.squeeze(values))
    if image.ndim == 3 and image.shape[0] in _DEPTHS:
        image = np.moveaxis(image, 0, 2)
    is_valid = image.ndim == 3 and min(image.shape[:2]) >= _MIN_SIDE and image.shape[2] in _DEPTHS
    return image if is_valid else None
