"""The engine's early stopping, as attributes that a loop by hand can read and assign too."""

import math
from dataclasses import replace
from typing import Any

from ..base_attributes import Members
from ..engine.errors import require
from ..engine.options import check_count
from ..engine.step.trees import Tree


def _best(field: str) -> Any:
    def read(algo: Members) -> Tree:
        return (algo._engine.epochs.best or algo._engine.first_weights)[field]

    def assign(algo: Members, value: Tree) -> None:
        engine = algo._engine
        if engine.epochs.looping:  # two judges would each count the epochs, and disagree
            require(
                not (algo.early_stopping and not engine.is_default),
                f"early_stopping keeps early_stop_{field} itself. Leave it out to do so by hand.",
            )
            algo.early_stopping, progress = None, engine.epochs.progress
            progress.early.epoch = progress.epoch + 1
        engine.epochs.best = (engine.epochs.best or engine.store.hold_evaluated()) | {field: value}

    return property(
        read, assign, doc=f"The {field} of the best epoch so far; until then, the first."
    )


class StoppingMembers(Members):
    _patience: int | None

    early_stop_params = _best("params")
    early_stop_state = _best("state")

    def _keep_first_weights(self) -> None:
        engine = self._engine
        if not engine.store.step:
            engine.first_weights = {name: engine.store.read(name) for name in ("params", "state")}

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
        return self._engine.epochs.progress.early.waited

    @patience_counter.setter
    def patience_counter(self, waited: int) -> None:
        check_count("patience_counter", waited, least=0)
        self._engine.epochs.progress.early.waited = waited

    @property
    def best_early_stop_loss(self) -> float:
        """The watched metric at the best epoch; infinite until there is one."""
        best = self._engine.epochs.progress.early.best
        return math.inf if best is None else best

    @best_early_stop_loss.setter
    def best_early_stop_loss(self, loss: Any) -> None:
        require(loss is not None, "best_early_stop_loss must be a number; math.inf resets it.")
        self._engine.epochs.progress.early.best = float(loss) if math.isfinite(loss) else None
