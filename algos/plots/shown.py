"""How an algorithm and a loaded run show themselves."""

from typing import TYPE_CHECKING

from .card import Facts, as_card, as_line
from .curves import plot_curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Shown:
    def _facts(self) -> Facts:
        raise NotImplementedError

    # Debuggers and tracebacks also show objects that are half built, or hold anything at all.

    def __repr__(self) -> str:
        try:
            return as_line(self._facts())
        except Exception:
            return f"<{type(self).__name__}>"

    def _repr_html_(self) -> str | None:
        try:
            return as_card(self._facts())
        except Exception:
            return None  # the notebook falls back on the line

    def plot(self, *metrics: str) -> "Figure":
        """The curves of `history`, with a panel for each metric and a line for each split.

        `metrics` are names such as "accuracy", or columns such as "validation/loss". Default: all.
        It needs the `plot` extra.
        """
        return plot_curves(self._facts(), metrics)
