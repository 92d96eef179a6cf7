"""Making a figure, and putting a user's words on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..engine.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

# Text options under which a label such as "$5 to $10" is not parsed as a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_LABEL = 28


def new_figure(
    rows: int = 1, columns: int = 1, width: float = 4.0, height: float = 3.0
) -> tuple["Figure", list["Axes"]]:
    """A figure and its panels, row by row. `width` and `height` are one panel's, in inches.

    pyplot does not know of it, so it needs no display and no closing. A notebook shows it once.
    """
    try:
        from .notebook_figure import NotebookFigure
    except ModuleNotFoundError as error:
        raise ConfigError(
            "Plots need Matplotlib. Install the 'plot' extra with pip install '.[plot]' in "
            "trainalgo's folder, or pip install matplotlib."
        ) from error
    figure = NotebookFigure(figsize=(columns * width, rows * height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    figure.show_when_cell_ends()
    return figure, panels


def short(label: object) -> str:
    """`label` on one line, cut in the middle, since long names often differ only at one end."""
    text, half = " ".join(str(label).split()), LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def add_legend(
    owner: "Axes | FigureBase", handles: Sequence[Any], labels: Sequence[str], **options: Any
) -> None:
    """Sets the labels afterwards, since Matplotlib would drop those that start with "_"."""
    legend = owner.legend(handles, ["label"] * len(handles), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=short(label), **PLAIN)
