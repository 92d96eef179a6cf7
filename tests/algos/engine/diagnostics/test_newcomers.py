"""Habits from other frameworks: each works, or is told what to do."""

import itertools

import jax
import numpy as np
import pytest
from support import assert_same, make

from trainalgo.algos import ConfigError, SupervisedTraining, TrainingAlgo, plot_confusion
from trainalgo.data import DataError, Dataset
from trainalgo.models import CNN, MLP

X = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
Y = (X[:, 0] > 0).astype(int)
BATCHES = [(X[:16], Y[:16]), (X[16:], Y[16:])]


def classifier(data, logdir=None):
    return SupervisedTraining(logdir, data, 16, MLP(2, ()), epochs=1)


def test_weights_that_a_loop_by_hand_only_returns_become_the_algorithms():
    class Local(TrainingAlgo):
        def _loss(self, params):
            return params["w"] ** 2, None

        def run(self):
            gradients, _ = self.get_grad_fn()(self.params)
            return self.update_model(self.params, gradients, self.optimizer_state)[0], {}

    algo = Local(None, None, 1, None, params={"w": 1.0}, optimizer="sgd", learning_rate=0.25)
    algo.run()
    assert algo.params["w"] == 0.5


@pytest.mark.parametrize(
    "data", [BATCHES, lambda: iter(BATCHES), {"train": (X, Y)}], ids=["list", "function", "dict"]
)
def test_any_kind_of_data_can_be_plotted(data):
    algo = classifier(data)
    accuracy = (algo.predict(X) == Y).mean()
    assert plot_confusion(algo).axes[0].get_title() == f"{accuracy:.1%} of 32 rows right"


def test_a_finished_run_knows_its_rows_in_another_order(tmp_path):
    random = np.random.default_rng(0)

    def shuffled():
        rows = random.permutation(32)
        yield X[rows], Y[rows]

    weights = classifier(shuffled, tmp_path).run()
    assert_same(classifier(shuffled, tmp_path).run(), weights)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="data goes to the constructor"):
        make().fit(BATCHES)
    with pytest.raises(ConfigError, match="one batch at a time"):
        classifier(BATCHES).predict(lambda: iter(BATCHES))
    with pytest.raises(ConfigError, match="True, for shares"):
        plot_confusion(classifier(BATCHES), normalize="pred")
    with pytest.raises(DataError, match="no numbers to learn from"):
        Dataset([{"idx": 0, "text": "a", "label": 1}])
    with pytest.raises(ValueError, match="channels last"):
        jax.eval_shape(CNN(2).init, jax.random.key(0), np.ones((2, 3, 16, 16), "f"))


def test_the_card_does_not_count_a_stream():
    algo = classifier(Dataset(lambda: itertools.cycle(BATCHES)))
    assert "train streamed" in algo._repr_html_()
