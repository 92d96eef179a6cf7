"""Slot Attention and its descendants, on pixels or on pretrained features, as one model."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from . import _fields
from ._fields import CountOrZero, NonNegative, SizesOrEmpty
from ._slots import checks, geometry, matching
from ._slots.attention import Corrector, Slots
from ._slots.checks import CHANNELS
from ._slots.edges import fit_to_edges
from ._slots.layers import Decoder, Encoder, PatchEncoder, Perceptron, Predictor
from ._slots.matching import Memory
from ._slots.patch_decoder import PatchDecoder

BOX_MLP, FOUND_SLOTS, DUPLICATE_COSINE = 256, 8, 0.5
Initial = Literal["learned", "gaussian", "normal", "boxes", "box_centers", "parts", "mask"]
Invariance = Literal[None, "t", "ts", "tsr"]


def unit_range(pixels: jax.Array) -> jax.Array:
    """Bytes as floats in [0, 1]; floats as they are."""
    return pixels.astype(jnp.float32) / 255 if pixels.dtype == jnp.uint8 else pixels


class SlotModel(nn.Module):
    """Encodes frames, lets slots compete for them, and decodes each slot to a mask and targets.

    The defaults are a small box-conditioned model that learns on a CPU. `MatchingSlots` is this
    class with the defaults for real footage, and the other subclasses have the papers'.

    Attributes:
        targets: What is predicted: any of "rgb", "flow" and "depth"; or, with a `backbone`, its
            "features" and the "similarity" of each patch to those of the next frame.
        slots: How many. With boxes, None is one for each and one for the background.
        width: Size of a slot, and of its queries, keys and values.
        initial: "learned" vectors; "gaussian" with a learned mean and spread; standard "normal";
            or from the first frame's "boxes" or "box_centers". With `matching`: "boxes", the first
            frame's "mask", or the "parts" that the clip itself falls into.
        iterations: Rounds of attention in each frame.
        slot_mlp: Hidden width of the MLP after the GRU; 0 for none.
        invariance: None, or what slots carry beside their vector: "t" for a position, "ts" for a
            scale too, "tsr" for a rotation too.
        relative_mlp: Hidden width of the MLP that gives each invariant slot keys and values of
            its own; with 0, slots share them.
        learn_poses: Learn the initial poses, which are otherwise random.
        kernel_size: Side of every convolution.
        encoder_channels, encoder_strides: Of each convolution.
        encoder_mlp: Hidden width of the MLP on each token; 0 for none.
        predictor_heads, predictor_mlp: Of the transformer block between frames; 0 heads for none.
        decoder_channels: Of each layer.
        decoder_strides: By how much each convolution enlarges; empty for dense layers.
        original: Use the first paper's position embedding, and its place for epsilon.
        locality, mask_locality: By how much attention and mask logits fall with each of a slot's
            scales of distance from it. This field and the next three are in no paper.
        moments: Tell each slot the shape, size and movement of what it attends to.
        grid_gain: Multiplies the decoder's coordinates, so that edges sharpen sooner.
        head_scale: Multiplies the initial weights of the decoder's last layer.
        backbone: A DINOv2 or ViT from `load_pretrained`. It is frozen, and takes the place of the
            convolutions. The decoder is then DINOSAUR's, over its patches.
        matching: In place of learned attention, a patch joins the slot of the patches whose keys
            are like its own, which needs no training. Only a change of those keys is learned.
        mixer_blocks: Decode with VideoSAUR's mixer, which has this many blocks.
        first_iterations: Further rounds of attention in the first frame.
        norm_first: The block between frames normalises before its layers.
        merge_duplicates: Slots that attend to the same place give their masks to the first of them.
            Spare slots tend to copy an object. It changes no prediction, and so no training.
    """

    targets: Sequence[str] = ("rgb",)
    slots: int | None = None
    width: int = 32
    initial: Initial = "boxes"
    iterations: int = 2
    slot_mlp: CountOrZero = 64
    invariance: Invariance = "ts"
    relative_mlp: CountOrZero = 0
    learn_poses: bool = False
    kernel_size: int = 3
    encoder_channels: Sequence[int] = (16, 32)
    encoder_strides: Sequence[int] = (2, 1)
    encoder_mlp: CountOrZero = 0
    predictor_heads: CountOrZero = 2
    predictor_mlp: int = 64
    decoder_channels: Sequence[int] = (32, 32)
    decoder_strides: SizesOrEmpty = ()
    original: bool = False
    locality: NonNegative = 2.0
    mask_locality: NonNegative = 3.0
    moments: bool = True
    grid_gain: NonNegative = 5.0
    head_scale: NonNegative = 0.1
    backbone: Any = None
    matching: bool = False
    mixer_blocks: CountOrZero = 0
    first_iterations: CountOrZero = 0
    norm_first: bool = False
    merge_duplicates: bool = False

    def __post_init__(self) -> None:
        _fields.check_fields(self, SlotModel)
        checks.check_combination(self)
        super().__post_init__()

    @property
    def conditioned(self) -> bool:
        """Whether the slots start from the first frame's boxes or mask."""
        return self.initial in ("boxes", "box_centers", "mask")

    @nn.nowrap
    def _has_last_relu(self) -> bool:
        return True

    def setup(self) -> None:
        if self.backbone is None:
            positions = None if self.invariance else "corners" if self.original else "linear"
            layers = (self.encoder_channels, self.encoder_strides, self.kernel_size)
            self.encoder: Any = Encoder(*layers, self.encoder_mlp, positions, self._has_last_relu())
            layers = (self.decoder_channels, self.decoder_strides, self.kernel_size)
            outputs = 1 + sum(CHANNELS[name] for name in self.targets)
            self.decoder: Any = Decoder(*layers, outputs, self.head_scale)
        else:
            self.encoder = PatchEncoder(self.encoder_mlp, self.width)
            self.decoder = PatchDecoder(self.decoder_channels, self.mixer_blocks, self.targets)
            width, zeros = self.backbone.network.width, nn.initializers.zeros
            self.key_change = nn.Dense(width, use_bias=False, kernel_init=zeros)
        self.corrector = Corrector(
            self.width,
            self.iterations,
            self.slot_mlp,
            self.invariance or "",
            self.relative_mlp,
            self.original,
            self.locality,
            self.moments,
        )
        self.predictor = Predictor(self.predictor_heads, self.predictor_mlp, self.norm_first)

    def encode(self, video: jax.Array) -> jax.Array:
        """The `patches` `[batch, T, h, w, 2, channels]` of the backbone: features, and keys."""
        patches = jax.lax.stop_gradient(self.backbone.patches(jax.lax.collapse(video, 0, 2)))
        return patches.reshape(*video.shape[:2], *patches.shape[1:])

    def _real_tokens(self, padding_mask: jax.Array | None) -> jax.Array | None:
        """Bool `[batch, T, N]`, true for the tokens that have a real pixel."""
        if padding_mask is None:
            return None
        cells = jax.lax.collapse(padding_mask[..., None].astype(jnp.float32), 0, 2)
        tile = (self.backbone.patch_size if self.backbone else math.prod(self.encoder_strides),) * 2
        ends = [(0, -side % tile[0]) for side in padding_mask.shape[2:4]]
        return (nn.max_pool(cells, tile, tile, ends) > 0).reshape(*padding_mask.shape[:2], -1)

    def _keys(self, patches: jax.Array, real: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """What is matched, `[batch, T, N, channels]`, and 1 for its real ones, `[batch, T, N]`."""
        keys = matching.unit(jax.lax.collapse(patches[..., 1, :], 2, 4).astype(jnp.float32))
        valid = jnp.ones(keys.shape[:3]) if real is None else real.astype(jnp.float32)
        mean = jnp.einsum("btn,btnc->btc", valid / valid.sum(2, keepdims=True).clip(1), keys)
        return matching.unit(keys + self.key_change(keys - mean[:, :, None])), valid

    @nn.compact
    def start(
        self,
        video: jax.Array,
        boxes: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        padding_mask: jax.Array | None = None,
        patches: jax.Array | None = None,
        prompted: bool = True,
    ) -> Any:
        """The slots before the first frame, as a `carry`. Random ones draw from "slots".

        It reads the first frame of `video`, or for "parts" eight that are spread over it. `mask` is
        that frame's labels, `[batch, H, W]`. Unless `prompted`, a matching model starts from parts.
        """
        checks.check_video(self, video, padding_mask)
        if not (self.matching or self.first_iterations):
            return self._first_slots(len(video), boxes)
        frames = jnp.zeros((len(video), 1), int)
        if finds_parts := self.matching and not (self.conditioned and prompted):
            shown = jnp.ones(video.shape[:2]) if padding_mask is None else padding_mask.any((2, 3))
            frames = matching.key_frames(shown.sum(1).astype(int), video.shape[1])
        video, padding_mask, patches = jax.tree.map(
            lambda clips: jax.vmap(lambda clip, own: clip[own])(clips, frames),
            (video, padding_mask, patches),
        )
        patches = self.encode(video) if patches is None else patches
        real, grid = self._real_tokens(padding_mask), patches.shape[2:4]
        if not self.matching:
            tokens = self.encoder(jax.lax.collapse(patches[:, 0, ..., 0, :], 1, 3))
            slots = self._first_slots(len(video), boxes)
            places = jnp.asarray(geometry.make_grid(*grid))
            real = None if real is None else real[:, 0]
            return self.corrector(slots, tokens, places, real, self.first_iterations)[0]
        keys, valid = self._keys(patches, real)
        if finds_parts:
            discover = functools.partial(matching.discover, slots=self.found_slots, grid=grid)
            return jax.vmap(discover, (0, 0, None))(keys, valid, self.make_rng("slots"))
        keys, valid = keys[:, 0], valid[:, 0]
        return jax.vmap(matching.remember)(
            keys, valid, self._owners(keys, valid, grid, boxes, mask)
        )

    @property
    def found_slots(self) -> int:
        """How many slots a matching model fills without a prompt."""
        return FOUND_SLOTS if self.conditioned else self.slots or FOUND_SLOTS

    def _owners(
        self, keys: jax.Array, valid: jax.Array, grid: tuple[int, ...], boxes: Any, mask: Any
    ) -> jax.Array:
        """Each slot's share `[batch, N, K]` of the first frame's patches."""
        if mask is None or not self.slots:
            checks.check_boxes(self, boxes, len(keys))
        slots = self.slots or boxes.shape[1] + 1
        if mask is not None:
            tile = (self.backbone.patch_size,) * 2
            return jax.lax.collapse(nn.avg_pool(jax.nn.one_hot(mask, slots), tile, tile), 1, 3)
        boxes = jnp.pad(boxes, [(0, 0), (0, slots - 1 - boxes.shape[1]), (0, 0)])
        covered = jax.vmap(lambda own: matching.coverage(own, *grid))(boxes)
        return jax.vmap(matching.within_boxes)(keys, valid, covered)

    def _first_slots(self, batch: int, boxes: jax.Array | None) -> Slots:
        if self.conditioned:
            checks.check_boxes(self, boxes, batch)
            assert boxes is not None
            spare = (self.slots or boxes.shape[1] + 1) - boxes.shape[1] - 1
            boxes, sized = jnp.pad(boxes, [(0, 0), (1, spare), (0, 0)]), self.initial == "boxes"
            seen = boxes if sized else (boxes[..., :2] + boxes[..., 2:]) / 2
            z = Perceptron(BOX_MLP, self.width, name="initial")(seen)
            return Slots(z, geometry.pose_of_boxes(boxes, sized) if self.invariance else None)

        assert self.slots is not None
        shape = (batch, self.slots, self.width)
        if self.initial == "learned":
            z = self.param("initial_slots", nn.initializers.normal(1.0), shape[1:], jnp.float32)
        else:
            z = jax.random.normal(self.make_rng("slots"), shape)
        if self.initial == "gaussian":
            mean, log_spread = (
                self.param(f"initial_{name}", nn.initializers.zeros, shape[2:], jnp.float32)
                for name in ("mean", "log_spread")
            )
            z = mean + jnp.exp(log_spread) * z
        return Slots(jnp.broadcast_to(z, shape), self._first_pose(*shape[:2]))

    def _first_pose(self, batch: int, slots: int) -> geometry.Pose | None:
        if not self.invariance:
            return None
        if not self.learn_poses:
            return geometry.random_pose(self.make_rng("slots"), (batch, slots))
        learned = self.param("initial_pose", lambda k: geometry.random_pose(k, (slots,))._asdict())
        pose = geometry.Pose(
            **{n: jnp.broadcast_to(a, (batch, *a.shape)) for n, a in learned.items()}
        )
        return pose._replace(scale=pose.scale.clip(geometry.SMALLEST_SCALE, geometry.LARGEST_SCALE))

    def __call__(
        self,
        video: jax.Array,
        boxes: jax.Array | None = None,
        padding_mask: jax.Array | None = None,
        carry: Any = None,
        pixels: jax.Array | None = None,
        patches: jax.Array | None = None,
    ) -> dict[str, Any]:
        """Segments and reconstructs `video`, `[batch, T, H, W, 3]`: uint8, or floats in [0, 1].

        Args:
            boxes: the first frame's, `[batch, objects, 4]`, as (ymin, xmin, ymax, xmax) in [0, 1].
            padding_mask: bool `[batch, T, H, W]`, true for real pixels.
            carry: an earlier call's, to go on where it ended.
            pixels: `[P]` indices into a flattened frame. Only those are decoded, and P takes the
                place of H, W in the results.
            patches: what `encode` gives for `video`, if that is known.

        Returns:
            "segmentation" `[batch, T, H, W]`, soft "masks" `[batch, T, K, H, W]`, each target
            `[batch, T, H, W, channels]` and each slot's own, such as "slot_rgb",
            `[batch, T, K, H, W, channels]`; "slots" `[batch, T, K, width]`, their "attention"
            `[batch, T, K, h, w]`, what they have of "position", "scale" and "angle"; and "carry".
            With a backbone, a target is `[batch, T, h, w, channels]`, and no slot has its own.
        """
        checks.check_video(self, video, padding_mask)
        if self.backbone is not None and patches is None:
            patches = self.encode(video)
        if carry is None:
            carry = self.start(video, boxes, padding_mask=padding_mask, patches=patches)
        # The weights' dtype sets the precision, since uint8 pixels and carried slots cannot.
        weights = jax.tree.leaves(self.variables.get("params", {}))
        dtype = weights[0].dtype if weights else jnp.float32
        frames = unit_range(video).astype(dtype)
        if padding_mask is not None:
            frames = jnp.where(padding_mask[..., None], frames, 0)
        valid = self._real_tokens(padding_mask)
        seen = frames if patches is None else patches[..., 0, :].astype(dtype)
        tokens = self.encoder(jax.lax.collapse(seen, 0, 2))
        if patches is None:
            out, pose = self._attend(carry, tokens, valid, video.shape[:2])
            return self._merged(out | self._decode(out["slots"], pose, video.shape[2:4], pixels))
        if self.matching:
            out = self._match(carry, tokens, *self._keys(patches, valid))
        else:
            out, _ = self._attend(carry, tokens, valid, video.shape[:2])
        return self._merged(out | self._decode_patches(out, frames, seen.shape[-1], pixels))

    def _merged(self, out: dict[str, Any]) -> dict[str, Any]:
        if not self.merge_duplicates:
            return out
        maps = matching.unit(jax.lax.collapse(out["attention"], 3))
        is_same = jnp.eye(maps.shape[2], dtype=bool) | (
            maps @ maps.swapaxes(2, 3) > DUPLICATE_COSINE
        )
        first = is_same.argmax(-1)
        owners = jax.nn.one_hot(jnp.take_along_axis(first, first, -1), maps.shape[2])
        masks = jnp.einsum("btkj,btk...->btj...", owners, out["masks"])
        return out | {"masks": masks, "segmentation": masks.argmax(2)}

    def _match(
        self, memory: Memory, tokens: jax.Array, keys: jax.Array, valid: jax.Array
    ) -> dict[str, Any]:
        def follow(memory: Memory, *frames: jax.Array) -> Any:
            return jax.lax.scan(
                lambda m, frame: matching.match(m, *frame, grid=grid), memory, frames
            )

        grid = tokens.shape[1:3]
        memory, masks = jax.vmap(follow)(memory, keys, valid)
        shares = (masks / (masks.sum(2, keepdims=True) + 1e-3)).astype(tokens.dtype)
        z = jnp.einsum("btnk,btnd->btkd", shares, tokens.reshape(*keys.shape[:3], -1))
        attention = masks.swapaxes(2, 3).reshape(*z.shape[:3], *grid)
        return {"slots": z, "attention": attention, "carry": memory}

    def _decode_patches(
        self, out: dict[str, Any], frames: jax.Array, features: int, pixels: jax.Array | None
    ) -> dict[str, jax.Array]:
        (*clips, slots, rows, columns), size = out["attention"].shape, frames.shape[2:4]
        given = out["attention"].reshape(-1, slots, rows * columns) if self.matching else None
        z = jax.lax.collapse(out["slots"], 0, 2)
        masks, targets = self.decoder(z, (rows, columns), features, given)
        masks = masks.reshape(-1, slots, rows, columns).astype(jnp.float32)
        if pixels is not None:
            y, x = (part // self.backbone.patch_size for part in jnp.divmod(pixels, size[1]))
            masks = masks[..., y, x]
        else:
            if self.matching:
                pictures = jax.lax.collapse(frames, 0, 2).astype(jnp.float32)
                masks = jax.lax.map(lambda both: fit_to_edges(*both), (masks, pictures))
            masks = jax.image.resize(masks, (*masks.shape[:2], *size), "linear")
        masks = masks.reshape(*clips, *masks.shape[1:])
        targets = {n: t.reshape(*clips, rows, columns, -1) for n, t in targets.items()}
        return {"segmentation": masks.argmax(2), "masks": masks, **targets}

    def _attend(
        self, carry: Slots, tokens: jax.Array, valid: jax.Array | None, clips: tuple[int, ...]
    ) -> tuple[dict[str, Any], geometry.Pose | None]:
        """Slot attention over `tokens` `[batch * T, h, w, channels]`; `clips` is (batch, T)."""
        grid = jnp.asarray(geometry.make_grid(*tokens.shape[1:3]))

        def step(model: SlotModel, slots: Slots, frame: tuple) -> tuple[Slots, tuple]:
            features, real = frame
            (z, pose), attention = model.corrector(slots, features, grid, real)
            following = Slots(model.predictor(z) if model.predictor_heads else z, pose)
            if real is not None:  # slots wait through a frame that is all padding
                keep = jax.vmap(jnp.where)
                following = jax.tree.map(lambda *a: keep(real.any(1), *a), following, slots)
            return following, (z, pose, attention)

        over_time = nn.scan(
            step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
        )
        pose = jax.tree.map(lambda part: part.astype(jnp.float32), carry.pose)
        flat = tokens.reshape(*clips, len(grid), -1)
        carry, (z, pose, attention) = over_time(
            self, Slots(carry.vectors.astype(tokens.dtype), pose), (flat, valid)
        )
        attention = attention.reshape(*z.shape[:3], *tokens.shape[1:3])
        out = {"slots": z, "attention": attention, "carry": carry}
        if self.invariance:
            out |= dict(list(pose._asdict().items())[: len(self.invariance)])
        return out, pose

    def _decode(
        self,
        z: jax.Array,
        pose: geometry.Pose | None,
        size: tuple[int, ...],
        pixels: jax.Array | None,
    ) -> dict[str, jax.Array]:
        if pixels is not None and self.decoder_strides:
            raise ValueError("Only a dense decoder can decode single pixels; leave out `pixels`.")
        grid = jnp.asarray(geometry.make_grid(*size))
        grid, shape = (grid, size) if pixels is None else (grid[pixels], pixels.shape)
        seen, seen_shape = grid, [1, len(grid)]
        if self.decoder_strides:
            seen_shape = [-(-side // math.prod(self.decoder_strides)) for side in size]
            seen = jnp.asarray(geometry.make_grid(*seen_shape))
        if self.invariance and pose:
            seen = geometry.relative_grid(seen, pose, self.invariance)
        elif self.original:
            seen = geometry.with_corners(seen)
        seen = self.grid_gain * seen.reshape(-1, *seen_shape, seen.shape[-1])
        decoded = self.decoder(z.reshape(-1, self.width), seen)
        if self.decoder_strides:
            decoded = decoded[:, : size[0], : size[1]]
        decoded = decoded.reshape(*z.shape[:3], len(grid), -1).astype(jnp.float32)

        logits, own = decoded[..., 0], decoded[..., 1:]
        if self.invariance and pose and self.mask_locality:
            logits += self.mask_locality * geometry.falloff(grid, pose, self.invariance)
        masks = jax.nn.softmax(logits, axis=2)
        mixed = (masks[..., None] * own).sum(2).reshape(*z.shape[:2], *shape, -1)
        own = own.reshape(*z.shape[:3], *shape, -1)
        out = {
            "segmentation": logits.argmax(2).reshape(mixed.shape[:-1]),
            "masks": masks.reshape(own.shape[:-1]),
        }
        first = 0
        for name in self.targets:
            part, first = slice(first, first + CHANNELS[name]), first + CHANNELS[name]
            out |= {name: mixed[..., part], f"slot_{name}": own[..., part]}
        return out
