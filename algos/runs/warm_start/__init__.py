"""Starting an algorithm from other weights.

`copying` reads any kind of source, and copies the parameters that fit. `compatibility` refuses
weights that fit in shape but would compute something else. `heads` adapts a copied output layer to
new classes or units, and `statistics` measures the batch statistics that a source lacks. All three
find out what they need by applying the model to a few training rows, through `probes.Probe`.
`trained_rows` finds the rows that a saved run was trained on, to keep them out of the scores.
"""

# Old names, until their users have switched.
from typing import Any

from .copying import WarmStartReport as WarmStartReport
from .copying import start_from as start_from
from .statistics import complete_statistics as _complete


def encoding_of(preprocessing: Any) -> Any:
    return preprocessing.encoding()


def complete_statistics(algo: Any) -> None:
    store = algo._engine.store
    _complete(algo, (store.peek("params"), store.peek("state")), algo._engine.epochs.only_evaluates)
