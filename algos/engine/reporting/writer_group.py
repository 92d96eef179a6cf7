"""`WriterGroup`: several writers as one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..step.trees import detached
from . import writers
from .tracker import Tracker
from .writers import Writer


def _as_bytes(image: Any, layout: str) -> np.ndarray:
    """uint8 `[height, width, channels]`, as TensorBoard would show `image`: floats are 0 to 1."""
    from .tensorboard import convert_to_HWC

    array = np.asarray(detached(image))
    if array.dtype != np.uint8:
        array = np.clip(np.nan_to_num(array.astype(np.float32)) * 255, 0, 255).astype(np.uint8)
    return np.asarray(convert_to_HWC(array, layout), np.uint8)


class WriterGroup:
    """Passes each call to the members that have the method.

    Scalars, text and images are also translated for the members that speak the other style. `step`
    gives the step for a call that names none.
    """

    is_group = True

    def __init__(self, members: Sequence[Writer], step: Callable[[], int]) -> None:
        self.members, self._step = tuple(members), step

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("add_", "write_")) or name in ("flush", "close"):
            return lambda *args, **kwargs: self._call(name, *args, **kwargs)
        for member in () if name.startswith("_") else self.members:
            if not isinstance(member, Tracker) and hasattr(member, name):
                return getattr(member, name)
        raise AttributeError(name)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            if method.startswith("write_"):
                writers.call_if_supported(member, method, *args, **kwargs)
            elif hasattr(member, method):
                getattr(member, method)(*args, **kwargs)

    def _others(
        self, method: str, tag: str, value: Any, step: int | None, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[Writer, int]]:
        """Calls tensorboardX's `method`, and yields the members that lack it, with the step."""
        step = self._step() if step is None else step
        for member in self.members:
            if hasattr(member, method):
                getattr(member, method)(tag, value, step, *args, **kwargs)
            else:
                yield member, step

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        others = self._others("add_scalar", tag, scalar_value, global_step, *args, **kwargs)
        for member, step in others:
            value = scalar_value.item() if hasattr(scalar_value, "item") else scalar_value
            writers.write_scalars(member, {tag: float(value)}, step)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Any, global_step: int | None = None, **kwargs: Any
    ) -> None:
        values = {f"{main_tag}/{tag}": float(value) for tag, value in tag_scalar_dict.items()}
        others = self._others("add_scalars", main_tag, tag_scalar_dict, global_step, **kwargs)
        for member, step in others:
            writers.write_scalars(member, values, step)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        others = self._others("add_text", tag, text_string, global_step, *args, **kwargs)
        for member, step in others:
            writers.write_text(member, tag, text_string, step)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: int | None = None, **kwargs: Any
    ) -> None:
        for member, step in self._others("add_image", tag, img_tensor, global_step, **kwargs):
            image = _as_bytes(img_tensor, kwargs.get("dataformats", "CHW"))
            writers.write_image(member, tag, image, step)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: int | None = None, **kwargs: Any
    ) -> None:
        layout = kwargs.get("dataformats", "NCHW")
        for member, step in self._others("add_images", tag, img_tensor, global_step, **kwargs):
            # tensorboardX takes a list of images with the layout of one.
            image = _as_bytes(img_tensor, layout if "N" in layout else f"N{layout}")
            writers.write_image(member, tag, image, step)

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True
    ) -> None:
        from .tensorboard import figure_to_image

        image = figure_to_image(figure, close)
        self.add_image(tag, image, global_step, dataformats="NCHW"[-image.ndim :])

    def add_hparams(self, hparam_dict: Any, metric_dict: Any, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            if hasattr(member, "add_hparams"):
                member.add_hparams(hparam_dict, metric_dict, *args, **kwargs)
            else:
                writers.write_hparams(member, hparam_dict)
                writers.write_scalars(member, metric_dict, self._step())

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for member in self.members:
            writers.write_scalars(member, scalars, step)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for member in self.members:
            for tag, text in texts.items():
                writers.write_text(member, tag, text, step)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each image is `[height, width, channels]` or `[images, height, width, channels]`."""
        for tag, image in images.items():
            shown = _as_bytes(image, "NHWC" if np.ndim(image) == 4 else "HWC")
            for member in self.members:
                writers.write_image(member, tag, shown, step)

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        for member in self.members:
            writers.write_hparams(member, hparams)
