"""Old names, until their users have switched."""

from ..display.card import RunSummary
from ..display.notebook_display import NotebookDisplay


class Shown(NotebookDisplay):
    def _run_summary(self) -> RunSummary:
        return self._facts()  # type: ignore[attr-defined]
