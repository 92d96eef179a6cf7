"""A variance whose mean dwarfs its spread."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import Regression, make

from trainalgo.algos import Aux, Optimization, Variance
from trainalgo.algos.engine.step.metrics import MetricLayout, add_tallies, tally
from trainalgo.data import Dataset

VALUES = (1e5 + np.linspace(-2, 2, 64)).astype(np.float32)  # each batch has a mean of its own
ROUNDING = 2 * float(np.spacing(VALUES[0]))  # of the values themselves


class Spread(Regression):
    def _loss(self, params, state, batch, ctx):
        loss = super()._loss(params, state, batch | {"target": 0.0}, ctx)[0]
        return loss, Aux(state, {"spread": Variance(batch["target"])})


@pytest.mark.parametrize("microbatches", [1, 4])
def test_it_is_that_of_the_whole_split_in_any_batches(microbatches):
    split = (np.arange(64, dtype=np.float32)[:, None] / 64, VALUES)
    options = {"optimization": Optimization(microbatches=microbatches), "eval_batch_size": 7}
    algo = make(Spread, data=Dataset(split, (split[0] + 1, VALUES)), epochs=1, **options)
    algo.run()
    found = algo.history[["train/spread", "validation/spread"]]
    np.testing.assert_allclose(found, VALUES.var(dtype=float), atol=ROUNDING)


def test_it_can_be_read_for_the_batches_since_a_log_step():
    batches = [{"spread": tally("spread", Variance(part), 1)} for part in VALUES.reshape(4, 16)]
    layout = MetricLayout(batches[0])
    totals = [jnp.asarray(layout.zeros)]
    for batch in batches:
        totals.append(add_tallies(totals[-1], batch))
    recent = layout.read(totals[-1], since=totals[2])["spread"]
    assert recent == pytest.approx(VALUES[32:].var(dtype=float), abs=ROUNDING)
