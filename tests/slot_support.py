"""Tiny slot models, and the papers' equations in plain NumPy to hold them against."""

import jax
import numpy as np

from trainalgo.models import SlotModel

KEY = jax.random.key(0)
TINY = {
    "width": 8,
    "iterations": 1,
    "slot_mlp": 0,
    "encoder_channels": (4,),
    "encoder_strides": (2,),
    "predictor_heads": 0,
    "decoder_channels": (8,),
}
PLAIN = {"invariance": None, "locality": 0, "mask_locality": 0, "moments": False}


def tiny(**fields):
    return SlotModel(**TINY | fields)


def random_params(module, *inputs, seed=0):
    """Unlike `init`, leaves no zero bias or scale for a mistake to hide behind."""
    random = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, KEY, *inputs)["params"]
    return jax.tree.map(lambda leaf: random.uniform(-0.7, 0.7, leaf.shape).astype("f4"), shapes)


def dense(p, x):
    return x @ p["kernel"].astype(float) + p.get("bias", 0)


def norm(p, x):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def mlp(p, x):
    return dense(p["out"], np.maximum(dense(p["hidden"], x), 0))


def softmax(x, axis):
    x = np.exp(x - x.max(axis, keepdims=True))
    return x / x.sum(axis, keepdims=True)


def gru(p, z, u):
    reset, keep = (1 / (1 + np.exp(-dense(p[f"i{g}"], u) - dense(p[f"h{g}"], z))) for g in "rz")
    return keep * z + (1 - keep) * np.tanh(dense(p["in"], u) + reset * dense(p["hn"], z))


def grid_of(height, width):
    return np.array([(y, x) for y in np.linspace(-1, 1, height) for x in np.linspace(-1, 1, width)])


def turned(offsets, angle):
    """The transposed rotation, in (x, y) order, of `offsets` `[K, N, 2]` in (y, x) order."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return np.einsum("ijk,kni->knj", rotation, offsets[..., ::-1])[..., ::-1]


def relative(grid, position, scale, angle, invariance):
    offsets = turned(grid - position[:, None], angle * ("r" in invariance))
    return offsets / (5 * scale[:, None]) if "s" in invariance else offsets


def slot_attention(p, z, pose, tokens, grid, iterations, invariance=""):
    """One example, with every slot's keys and values written out. Returns z, pose and A."""
    tokens = norm(p["token_norm"], tokens.astype(float))
    shared = dense(p["key"], tokens), dense(p["value"], tokens)
    position, scale, angle = pose or (None,) * 3
    for index in range(iterations + bool(invariance)):
        keys, values = (np.broadcast_to(x, (len(z), *x.shape)) for x in shared)
        if invariance:
            f = p["relative"]
            place = dense(f["position"], relative(grid, position, scale, angle, invariance))
            keys, values = (mlp(f, norm(f, x + place)) for x in shared)
        queries = dense(p["query"], norm(p["query_norm"], z))
        attention = softmax(np.einsum("kd,knd->kn", queries, keys) / np.sqrt(z.shape[1]), 0)
        w = attention / (attention.sum(1, keepdims=True) + 1e-8)
        if invariance:
            position = w @ grid
            offsets = grid - position[:, None]
            if "r" in invariance:
                c = np.einsum("kn,kni,knj->ijk", w, offsets, offsets)
                angle = np.arctan(2 * c[0, 1] / (c[1, 1] - c[0, 0])) / 2
                offsets = turned(offsets, angle)
            if "s" in invariance:
                scale = np.sqrt(np.einsum("kn,kni->ki", w + 1e-8, offsets**2)).clip(0.001, 2)
        if index < iterations:
            z = gru(p["gru"], z, np.einsum("kn,knd->kd", w, values))
            if "mlp" in p:
                z = z + mlp(p["mlp"], norm(p["mlp_norm"], z))
    return z, (position, scale, angle), attention


def convolve(p, x):
    """`x` `[H, W, C]`, with stride 1 and SAME padding."""
    size = len(p["kernel"])
    x = np.pad(x, [(size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (0, 1))
    return np.einsum("hwcij,ijco->hwo", windows, p["kernel"].astype(float)) + p["bias"]


def predictor(p, z):
    heads = p["attention"]
    q, k, v = (
        np.einsum("kd,dhe->hke", z, heads[name]["kernel"]) + heads[name]["bias"][:, None]
        for name in ("query", "key", "value")
    )
    mixed = softmax(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]), -1) @ v
    z = z + np.einsum("hke,hed->kd", mixed, heads["out"]["kernel"]) + heads["out"]["bias"]
    z = norm(p["attention_norm"], z)
    return norm(p["mlp_norm"], z + mlp(p["mlp"], z))


def dense_decoder(p, z, grid):
    """Masks `[K, N]` and the mixed prediction `[N, channels]`, for a decoder of two layers."""
    x = z[:, None] + dense(p["position"], grid)
    for name in ("dense_0", "dense_1"):
        x = np.maximum(dense(p[name], x), 0)
    x = dense(p["head"], x)
    masks = softmax(x[..., 0], 0)
    return masks, (masks[..., None] * x[..., 1:]).sum(0)
