"""A figure that a notebook shows exactly once, whether or not it is the value of its cell."""

import contextlib
import io
import sys
from typing import Any

from matplotlib.figure import Figure

from ..engine.notebooks import in_notebook

SHARPNESS = 2  # pixels per screen point


def _cell_events() -> Any:
    return sys.modules["IPython"].get_ipython().events


class NotebookFigure(Figure):
    def show_when_cell_ends(self) -> None:
        """Displays the figure as pyplot would, unless it has been displayed or saved by then."""
        if in_notebook():
            _cell_events().register("post_execute", self._show_now)

    def _stop_waiting(self) -> None:
        if in_notebook():
            with contextlib.suppress(ValueError):
                _cell_events().unregister("post_execute", self._show_now)

    def _show_now(self) -> None:
        self._stop_waiting()
        sys.modules["IPython"].display.display(self)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        self._stop_waiting()  # a figure that is saved after each epoch must not flood the cell
        super().savefig(*args, **kwargs)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=SHARPNESS * self.dpi)
        # Only the width is given, so that a narrow page scales the picture without squeezing it.
        return {"image/png": file.getvalue()}, {"image/png": {"width": round(self.bbox.width)}}
