"""`ImageViews`, and the shifts and flips of supervised training."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ..engine.errors import require
from ..engine.options import check_amount
from ..engine.step.trees import Batch
from .drawing import check_share

WIDEST_ASPECT = 4 / 3
JITTERED, HUE_PER_JITTER, LUMA = 0.8, 0.25, (0.299, 0.587, 0.114)
BLUR_DEVIATIONS, BLUR_SIDE = (0.1, 2.0), 224  # in pixels, for images of that side


@dataclass(frozen=True)
class ImageViews:
    """A resized crop, turned, mirrored, recoloured and blurred, drawn for each image on its own.

    It takes `[batch, height, width(, channels)]`. Changes of colour need floats in [0, 1] or bytes.

    Attributes:
        crop: the least share of the area that a crop keeps. Its sides' ratio changes by up to 4/3.
            1 keeps the whole image.
        rotation: the largest turn, in degrees.
        flip: mirrors half of the images from left to right.
        jitter: for 80% of the images, the largest relative change of brightness, contrast and
            saturation. Hue moves by a quarter as much.
        grey, blur, solarize: the shares of images that lose their colour, are blurred, and have
            their bright half inverted.
    """

    crop: float = 0.2
    rotation: float = 0.0
    flip: bool = True
    jitter: float = 0.4
    grey: float = 0.2
    blur: float = 0.5
    solarize: float = 0.0

    def __post_init__(self) -> None:
        check_amount("crop", self.crop, positive=True)
        check_amount("rotation", self.rotation)
        require(isinstance(self.flip, bool), f"flip must be True or False; got {self.flip!r}.")
        for name in ("crop", "jitter", "grey", "blur", "solarize"):
            check_share(name, getattr(self, name))

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        given = jnp.asarray(batch["features"])
        require(
            given.ndim in (3, 4) and (given.dtype == jnp.uint8 or given.dtype.kind not in "biu"),
            "ImageViews takes images [batch, height, width, channels], as floats or bytes; got "
            f"{given.dtype} of shape {given.shape}.",
        )
        white = 255 if given.dtype == jnp.uint8 else 1
        images = given.reshape(*given.shape[:3], -1).astype(jnp.float32) / white
        images = jax.vmap(self._view)(jax.random.split(key, len(images)), images) * white
        images = images.round() if white > 1 else images
        return {**batch, "features": images.reshape(given.shape).astype(given.dtype)}

    def _view(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """One image `[height, width, channels]`."""
        place, colour, blur = jax.random.uniform(key, (3, 6))
        image = self._recoloured(colour, self._resampled(place, image))
        if self.blur:
            low, high = (d * min(image.shape[:2]) / BLUR_SIDE for d in BLUR_DEVIATIONS)
            image = jnp.where(
                blur[0] < self.blur, blurred(image, low + blur[1] * (high - low)), image
            )
        if self.solarize:
            image = jnp.where((blur[2] < self.solarize) & (image >= 0.5), 1 - image, image)
        return image

    def _resampled(self, luck: jax.Array, image: jax.Array) -> jax.Array:
        """The crop, the turn and the flip, as one map from the new pixels to the old."""
        area = self.crop + (1 - self.crop) * luck[0]
        aspect = WIDEST_ASPECT ** (2 * luck[1] - 1) if self.crop < 1 else 1.0
        centre, offsets = [], []
        for side, stretch, shift in zip(image.shape, (1 / aspect, aspect), luck[2:4], strict=False):
            share = jnp.sqrt(area * stretch).clip(max=1)
            centre.append((side - 1) / 2 + (shift - 0.5) * (1 - share) * side)
            offsets.append((jnp.arange(side) - (side - 1) / 2) * share)
        down, across = (
            offsets[0][:, None],
            jnp.where(self.flip & (luck[4] < 0.5), -1, 1) * offsets[1],
        )
        angle = math.radians(self.rotation) * (2 * luck[5] - 1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        places = [centre[0] + cos * down - sin * across, centre[1] + sin * down + cos * across]

        def sample(channel: jax.Array) -> jax.Array:
            return jax.scipy.ndimage.map_coordinates(channel, places, 1, "nearest")

        return jax.vmap(sample, 2, 2)(image)

    def _recoloured(self, luck: jax.Array, image: jax.Array) -> jax.Array:
        is_rgb = image.shape[2] == 3
        if self.jitter:
            changes = (luck[0] < JITTERED) * self.jitter * (2 * luck[1:5] - 1)
            image = (image * (1 + changes[0])).clip(0, 1)
            image = (image + changes[1] * (image - image.mean((0, 1)))).clip(0, 1)
            if is_rgb:
                image += changes[2] * (image - _luma(image))
                image = _hue_turned(image, 2 * math.pi * HUE_PER_JITTER * changes[3]).clip(0, 1)
        return (
            jnp.where(luck[5] < self.grey, _luma(image), image) if is_rgb and self.grey else image
        )


def _luma(image: jax.Array) -> jax.Array:
    return (image * jnp.array(LUMA)).sum(-1, keepdims=True)


def _hue_turned(image: jax.Array, angle: jax.Array) -> jax.Array:
    """Turns each colour about the axis of greys.

    A way through HSV would test which channel equals the largest, and such a test can fail where
    the compiler computes a channel twice with different rounding.
    """
    mean = image.mean(-1, keepdims=True)
    across = (jnp.roll(image, 1, -1) - jnp.roll(image, -1, -1)) / math.sqrt(3)
    return mean + jnp.cos(angle) * (image - mean) + jnp.sin(angle) * across


def blurred(image: jax.Array, deviation: jax.Array) -> jax.Array:
    """A Gaussian blur of `[height, width, channels]`, with a deviation in pixels.

    It is two matrix products, since a convolution for each image is slow on a CPU.
    """
    down, across = (
        jax.nn.softmax(-0.5 * ((jnp.arange(side)[:, None] - jnp.arange(side)) / deviation) ** 2)
        for side in image.shape[:2]
    )
    return jnp.einsum("ih,hwc,jw->ijc", down, image, across)


def crop_and_flip(key: jax.Array, images: jax.Array, crop: float, flip: bool) -> jax.Array:
    """`images` `[batch, height, width, ...]`, each shifted and mirrored independently.

    Each side is padded by the share `crop` of its length, at least one pixel, with the edge's
    pixels, and a window of the old size is cut at random. `flip` mirrors half from left to right.
    """
    crop_key, flip_key = jax.random.split(key)
    count, shape = len(images), images.shape[1:]
    if crop:
        margins = [max(round(crop * side), 1) for side in shape[:2]]
        others = [0] * (len(shape) - 2)
        padded = jnp.pad(images, [(m, m) for m in (0, *margins, *others)], mode="edge")
        corners = jax.random.randint(crop_key, (count, 2), 0, 2 * jnp.array(margins) + 1)

        def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(image, [corner[0], corner[1], *others], shape)

        images = jax.vmap(cut)(padded, corners)
    if flip:
        mirrored = jax.random.bernoulli(flip_key, shape=(count, *[1] * len(shape)))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    return images
