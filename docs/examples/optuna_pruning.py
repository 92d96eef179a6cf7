"""Optuna searches the rate, the decay and the smoothing, and prunes poor trials early."""

import optuna
from sklearn.datasets import load_digits

from trainalgo.algos import DivergenceError, Execution, SupervisedTraining, shared_compilation
from trainalgo.data import Dataset
from trainalgo.models import MLP

x, y = load_digits(return_X_y=True)
data = Dataset.from_arrays(x / 16, y, validation_share=0.2)


def objective(trial):
    def report(algo, row):
        trial.report(row["validation/accuracy"], row["epoch"])
        if trial.should_prune():
            raise optuna.TrialPruned

    algo = SupervisedTraining(
        None,
        data,
        64,
        MLP(10),
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1.0, log=True),
        weight_decay=trial.suggest_float("weight_decay", 1e-4, 1.0, log=True),
        label_smoothing=trial.suggest_float("label_smoothing", 0.0, 0.3),
        epochs=15,
        execution=Execution(progress=False),
        callbacks=[report],
    )
    algo.run()
    return algo.evaluate("validation")["accuracy"]


def search(trials=20):
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
    )
    with shared_compilation():  # only the first trial compiles
        study.optimize(objective, n_trials=trials, catch=(DivergenceError,))
    return study


if __name__ == "__main__":
    best = search().best_trial
    print(f"Validation accuracy {best.value:.3f} with {best.params}")
