"""A figure that a notebook shows exactly once, whether or not it is the value of its cell."""

import io
import sys
from typing import Any

from matplotlib.figure import Figure

from trainalgo.algos.engine.bars import in_notebook

SHARPNESS = 2  # pixels per screen point


class NotebookFigure(Figure):
    _shown = False

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._shown, file = True, io.BytesIO()
        self.savefig(file, format="png", dpi=SHARPNESS * self.dpi)
        # Only the width, so that a narrow page scales the picture without squeezing it.
        return {"image/png": file.getvalue()}, {"image/png": {"width": round(self.bbox.width)}}

    def show_when_cell_ends(self) -> None:
        """As pyplot's figures are, unless the cell has displayed it by then."""
        if not in_notebook():
            return
        ipython = sys.modules["IPython"]
        events = ipython.get_ipython().events

        def show() -> None:
            events.unregister("post_execute", show)
            if not self._shown:
                ipython.display.display(self)

        events.register("post_execute", show)
