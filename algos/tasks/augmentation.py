"""Random changes to a batch of images, made on the device."""

import jax
import jax.numpy as jnp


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
