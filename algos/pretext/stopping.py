"""The engine's early stopping, as attributes that a loop by hand can read and assign too."""

import math
from dataclasses import replace
from typing import Any

from ..base import TrainingAlgo
from ..engine.errors import require
from ..engine.options import check_count


def _best(field: str) -> Any:
    return property(
        lambda algo: algo.early_stopping_state.best(field),
        lambda algo, value: algo.early_stopping_state.keep(field, value),
        doc=f"The {field} of the best epoch so far; until then, the first.",
    )


class StoppingMembers(TrainingAlgo):
    _patience: int | None

    early_stop_params = _best("params")
    early_stop_state = _best("state")

    @property
    def patience(self) -> int | None:
        """Epochs in a row without improvement after which training stops. None: never."""
        return self.early_stopping.patience if self.early_stopping else self._patience

    @patience.setter
    def patience(self, patience: int | None) -> None:
        check_count("patience", patience, least=0, optional=True)
        self._patience = patience
        if self.early_stopping:
            self.early_stopping = replace(self.early_stopping, patience=patience)

    @property
    def patience_counter(self) -> int:
        """Epochs since the best one."""
        return self.early_stopping_state.counters.waited

    @patience_counter.setter
    def patience_counter(self, waited: int) -> None:
        check_count("patience_counter", waited, least=0)
        self.early_stopping_state.counters.waited = waited

    @property
    def best_early_stop_loss(self) -> float:
        """The watched metric at the best epoch; infinite until there is one."""
        best = self.early_stopping_state.counters.best
        return math.inf if best is None else best

    @best_early_stop_loss.setter
    def best_early_stop_loss(self, loss: Any) -> None:
        require(loss is not None, "best_early_stop_loss must be a number; math.inf resets it.")
        self.early_stopping_state.counters.best = float(loss) if math.isfinite(loss) else None
