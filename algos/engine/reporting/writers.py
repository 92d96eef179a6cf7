"""Writes each kind of summary to a writer in the style of tensorboardX, PyTorch or CLU.

A writer must take scalars. Any other summary that it has no method for is skipped.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Writer = Any  # duck-typed: the libraries share no base class, and most methods are optional

# For each library whose `SummaryWriter` takes raw summaries, the module that defines `Summary`.
EVENT_WRITERS = {
    "tensorboardX": "tensorboardX.proto.summary_pb2",
    "torch.utils.tensorboard": "tensorboard.compat.proto.summary_pb2",
}


def _library(writer: Writer) -> str | None:
    for name in EVENT_WRITERS:
        if name in sys.modules and isinstance(writer, sys.modules[name].SummaryWriter):
            return name
    return None


def _is_unsupported(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, NotImplementedError) or _is_unsupported(error.__cause__)
    )


def _call_if_supported(writer: Writer, method: str, *args: object) -> None:
    """Some of CLU's writers raise `NotImplementedError`, and asynchronous ones only at `flush`."""
    if not hasattr(writer, method):
        return
    try:
        getattr(writer, method)(*args)
        if hasattr(writer, "flush"):
            writer.flush()
    except Exception as error:
        if not _is_unsupported(error):
            raise


def valid_utf8(text: str) -> str:
    """Protocol buffers refuse the lone surrogates that an undecodable file name leaves in text."""
    return text.encode(errors="replace").decode()


def write_scalars(writer: Writer, values: Mapping[str, float], step: int) -> None:
    if hasattr(writer, "write_scalars"):
        writer.write_scalars(step, dict(values))
    else:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step)


def write_text(writer: Writer, tag: str, text: str, step: int) -> None:
    tag, text = valid_utf8(tag), valid_utf8(text)
    if hasattr(writer, "add_text"):
        writer.add_text(tag, text, step)
    else:
        _call_if_supported(writer, "write_texts", step, {tag: text})


def takes_images(writer: Writer) -> bool:
    return hasattr(writer, "add_image") or hasattr(writer, "write_images")


def write_image(writer: Writer, tag: str, image: np.ndarray, step: int) -> None:
    """`image`: uint8 `[height, width, channels]`."""
    if hasattr(writer, "add_image"):
        writer.add_image(tag, image, step, dataformats="HWC")
    else:
        _call_if_supported(writer, "write_images", step, {tag: image})


def write_gif(writer: Writer, tag: str, gif: bytes, shape: tuple[int, ...], step: int) -> None:
    """TensorBoard plays a GIF that is given as an image. `add_video` would need moviepy."""
    if library := _library(writer):
        summary = sys.modules[EVENT_WRITERS[library]].Summary
        height, width, channels = shape
        image = summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=gif
        )
        values = [summary.Value(tag=tag, image=image)]
        writer._get_file_writer().add_summary(summary(value=values), step)


def write_embedding(
    writer: Writer, tag: str, points: np.ndarray, labels: Sequence[str] | None, step: int
) -> None:
    """Sends `points` `[rows, width]` to the projector. The writer must have `add_embedding`."""
    rounded = points.astype(np.float64).round(4)  # the projector's files are text
    if hasattr(writer, "write_embedding"):
        writer.write_embedding(step, tag, rounded, labels)
    else:
        writer.add_embedding(rounded, labels, global_step=step, tag=tag)


def _hparam(value: float | str) -> float | str:
    """tensorboardX logs a warning for infinity and NaN, and fails on integers over 64 bits."""
    if isinstance(value, str) or not math.isfinite(value):
        return valid_utf8(str(value))
    return value if isinstance(value, bool) else float(value)


def write_hparams(writer: Writer, settings: Mapping[str, object]) -> None:
    plain = {
        name: value if isinstance(value, int | float | str) else str(value)
        for name, value in settings.items()
        if value is not None
    }
    if library := _library(writer):
        # add_hparams would open a second run. With no experiment summary of its own,
        # TensorBoard compares runs on all their hyperparameters and scalars.
        hparams = {valid_utf8(name): _hparam(value) for name, value in plain.items()}
        _, session_start, _ = sys.modules[f"{library}.summary"].hparams(hparams, {})
        writer._get_file_writer().add_summary(session_start, 0)
    elif hasattr(writer, "write_hparams"):
        _call_if_supported(writer, "write_hparams", plain)
    elif hasattr(writer, "add_hparams"):
        writer.add_hparams(plain, {})
