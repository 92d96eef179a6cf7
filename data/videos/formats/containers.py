"""MP4 and other video files, decoded by FFmpeg through PyAV."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataError
from ...files.reading import decoding
from ..clip import MAX_PIXELS, Clip, Frame, Notes, check_frames, check_pixels

if TYPE_CHECKING:
    import av

# FFmpeg goes by content, so a playlist named clip.mp4 would have it open other files and URLs.
# It therefore gets an open file, only the demuxers of self-contained formats, and no protocol.
OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,h264,hevc,flv,ogg,asf,yuv4mpegpipe",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
# By default a decoder conceals damage; "explode" makes it raise.
DECODER_OPTIONS = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}


def read_video(path: Path, notes: Notes) -> Iterator[Clip]:
    """The main picture track of a video file, as a player would show it."""
    try:
        import av
    except ImportError as error:
        raise DataError(
            f"Reading {path} needs PyAV. Install the 'video' extra with pip install '.[video]' in "
            "trainalgo's folder, or run pip install av."
        ) from error

    # Before version 19, which dropped the argument, PyAV refused a title that is not UTF-8.
    is_old = int(av.__version__.split(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if is_old else {}
    with (
        decoding(path, "a video"),
        path.open("rb") as file,
        av.open(file, "r", options=OPEN_OPTIONS, **lenient) as container,
    ):
        stream: Any = container.streams.best("video")
        if stream is None:
            raise DataError(f"{path} has no picture track; remove it.")
        check_frames(path, stream.frames)
        codec = stream.codec_context
        if codec.width and codec.height:  # some formats give the size only with a frame
            check_pixels(path, codec.height, codec.width)
        codec.options = dict(DECODER_OPTIONS)
        rate = stream.average_rate or stream.guessed_rate
        rate = float(rate) if rate else None
        yield Clip(str(path), _frames(path, stream, rate, notes), rate)


def _as_displayed(pixels: np.ndarray, frame: "av.VideoFrame") -> np.ndarray:
    """`pixels` `[H, W, C]`, turned and mirrored as the frame's display matrix says."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _frames(path: Path, stream: Any, rate: float | None, notes: Notes) -> Iterator[Frame]:
    container, end, period = stream.container, 0.0, 1 / (rate or 1)
    with decoding(path, "a video"):
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise ValueError("a packet is incomplete")
            if packet.pts is not None:
                lasts = (packet.duration or 0) * stream.time_base or period
                end = max(end, float(packet.pts * stream.time_base + lasts))
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise ValueError("a frame does not decode cleanly")
                width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
                check_pixels(path, frame.height, width)
                # 16-bit pixels are not scaled, since they may hold only a camera's 10 or 12 bits.
                deep = re.fullmatch(r"(gray16|gbrp16|[rb]g[rb]48)[lb]e", frame.format.name)
                deep_format = "rgb48le" if len(frame.format.components) > 1 else None
                kind = deep_format if deep else "rgb24"
                pixels = frame.to_ndarray(format=kind, width=width, height=frame.height)
                pixels = np.atleast_3d(pixels).astype(np.float32) if deep else pixels
                yield {"features": _as_displayed(pixels, frame)}
    # A truncated file may just end early. That gets only a note, as sound may outlast the picture.
    announced = (container.duration or 0) / 1e6
    slack = period / 2 + (0.1 * announced if len(container.streams) > 1 else 0)
    if 0 < end < announced - slack:
        notes.setdefault(
            "short",
            f"The picture of {path.name} ends after {end:.2f} of {announced:.2f} seconds. The "
            "file may be cut short.",
        )
