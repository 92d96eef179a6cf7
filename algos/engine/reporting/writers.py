"""More than scalars, for writers in the style of tensorboardX, PyTorch or CLU."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

# The modules whose SummaryWriter takes raw summaries, and the module with each one's `Summary`.
EVENT_WRITERS = {
    "tensorboardX": "tensorboardX.proto.summary_pb2",
    "torch.utils.tensorboard": "tensorboard.compat.proto.summary_pb2",
}


def _library(writer: Any) -> str | None:
    for name in EVENT_WRITERS:
        if name in sys.modules and isinstance(writer, sys.modules[name].SummaryWriter):
            return name
    return None


def _is_unsupported(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, NotImplementedError) or _is_unsupported(error.__cause__)
    )


def _offer(writer: Any, method: str, *args: Any) -> None:
    """Some of CLU's writers have a method only to refuse it, perhaps later, from a thread."""
    if not hasattr(writer, method):
        return
    try:
        getattr(writer, method)(*args)
        if hasattr(writer, "flush"):
            writer.flush()
    except Exception as error:
        if not _is_unsupported(error):
            raise


def write_text(writer: Any, tag: str, text: str, step: int) -> None:
    if hasattr(writer, "add_text"):
        writer.add_text(tag, text, step)
    else:
        _offer(writer, "write_texts", step, {tag: text})


def takes_images(writer: Any) -> bool:
    return hasattr(writer, "add_image") or hasattr(writer, "write_images")


def write_image(writer: Any, tag: str, image: np.ndarray, step: int) -> None:
    """`image`: uint8 `[height, width, channels]`."""
    if hasattr(writer, "add_image"):
        writer.add_image(tag, image, step, dataformats="HWC")
    else:
        _offer(writer, "write_images", step, {tag: image})


def write_gif(writer: Any, tag: str, gif: bytes, shape: tuple[int, ...], step: int) -> None:
    """TensorBoard plays a GIF that is given as an image. `add_video` would need moviepy."""
    if library := _library(writer):
        summary = sys.modules[EVENT_WRITERS[library]].Summary
        height, width, channels = shape
        image = summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=gif
        )
        values = [summary.Value(tag=tag, image=image)]
        writer._get_file_writer().add_summary(summary(value=values), step)


def write_hparams(writer: Any, settings: Mapping[str, Any]) -> None:
    plain = {
        name: value if isinstance(value, int | float | str) else str(value)
        for name, value in settings.items()
        if value is not None
    }
    if library := _library(writer):
        # add_hparams would open a second run. With no experiment summary of its own,
        # TensorBoard compares runs on all their hyperparameters and scalars.
        _, session_start, _ = sys.modules[f"{library}.summary"].hparams(plain, {})
        writer._get_file_writer().add_summary(session_start, 0)
    elif hasattr(writer, "write_hparams"):
        _offer(writer, "write_hparams", plain)
    elif hasattr(writer, "add_hparams"):
        writer.add_hparams(plain, {})
