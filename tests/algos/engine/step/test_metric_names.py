"""Metrics of several phases, and several metrics from one `Collected`."""

import numpy as np
import pytest
from support import Regression, make

from trainalgo.algos import Aux, Collected, ConfigError, EarlyStopping, Phase


def quantiles(values):
    return {"low": values.min(), "high": values.max()}


class TwoPhases(Regression):
    own = "only_first"

    def phases(self):
        def phase(name, value, **more):
            def loss(params, state, batch, ctx):
                shared = {"size": value, "target": Collected(quantiles, (value * batch["target"],))}
                return self._loss(params, state, batch, ctx)[0], Aux(state, shared | more)

            return Phase(name, loss)

        return [phase("first", 1.0, **{self.own: 3.0}), phase("second", 2.0)]


def test_each_phase_keeps_a_shared_name_and_a_dict_gives_several_columns():
    algo = make(TwoPhases, epochs=1, early_stopping=EarlyStopping("second_target_high", "max"))
    algo.run()
    row, target = algo.history.iloc[0], algo.dataset["validation"]["target"]
    for split in "train", "validation":
        assert [row[f"{split}/{n}"] for n in ("first_size", "second_size", "only_first")] == [
            1,
            2,
            3,
        ]
    assert row["validation/first_target_low"] == np.min(target)
    assert row["validation/second_target_high"] == 2 * np.max(target)


def test_names_that_would_still_clash_are_refused():
    algo = make(TwoPhases)
    algo.own = "second_size"
    with pytest.raises(ConfigError, match="Two metrics would be called second_size"):
        algo.run()
