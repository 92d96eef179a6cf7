"""How an algorithm and a loaded run show themselves."""

from typing import TYPE_CHECKING

from .card import RunSummary, as_card, as_line
from .curves import plot_curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NotebookDisplay:
    """Gives a `repr`, a notebook card and `plot` to a class that can summarise its run."""

    def _run_summary(self) -> RunSummary:
        raise NotImplementedError

    # A repr must never raise: debuggers and tracebacks also show objects that are half built.

    def __repr__(self) -> str:
        try:
            return as_line(self._run_summary())
        except Exception:
            return f"<{type(self).__name__}>"

    def _repr_html_(self) -> str | None:
        try:
            return as_card(self._run_summary())
        except Exception:
            return None  # the notebook falls back on the line

    def plot(self, *metrics: str) -> "Figure":
        """The curves of `history`, with a panel for each metric and a line for each split.

        `metrics` are names such as "accuracy", or columns such as "validation/loss". Default: all.
        It needs the `plot` extra.
        """
        return plot_curves(self._run_summary(), metrics)
