"""The program whose comparisons are stored in `fixtures/comparisons`. It must stay as it is."""

from stored_runs import X, Y

from trainalgo.algos import pretrain_and_compare
from trainalgo.data import Dataset
from trainalgo.models import MLP


def compare(logdir, classes=("no", "yes"), algo="vime", model=None, **options):
    data = Dataset((X[:40], Y[:40]), test=(X[40:], Y[40:]), classes=classes)
    sizes = {"steps": 20, "batch_size": 8, "head_width": 2}
    labels = {"folds": 2, "finetune_rates": [0.01], "finetune_steps": 20}
    model = model or MLP(None, (2,), norm="batch")
    return pretrain_and_compare(logdir, data, algo, model=model, **sizes | labels | options)
