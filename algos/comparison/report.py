"""`Comparison`: the results as data, as a table and in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainalgo.algos.comparison.rows import Labelled
from trainalgo.algos.comparison.scoring import Metric
from trainalgo.algos.comparison.stages import Outcome
from trainalgo.algos.engine.reporting import text_table

if TYPE_CHECKING:
    import pandas as pd

SCRATCH = "supervised"
TITLES = {
    "linear_probe": "linear probe",
    "finetune": "fine-tune",
    SCRATCH: "from scratch",
    "logistic_regression": "logistic regression",
    "ridge_regression": "ridge regression",
    "boosted_trees": "boosted trees",
}
SPLITS = ("validation", "test")
COUNTS = ("used", "held_out", "folds", "test")


def title(name: str) -> str:
    """Of "q_match/finetune" or "supervised"."""
    method, _, stage = name.rpartition("/")
    return f"{method} {TITLES[stage]}".strip()


def score_all(outcomes: dict[str, Outcome], rows: Labelled, metric: Metric) -> dict[str, Any]:
    """By split, then by the name of each outcome."""
    held_out = {name: outcome.held_out for name, outcome in outcomes.items()}
    scored = {"validation": metric.report(held_out, rows.held_out_target, SCRATCH)}
    if rows.test:
        tested = {name: outcome.test for name, outcome in outcomes.items()}
        scored["test"] = metric.report(tested, rows.test[1], SCRATCH)
    return scored


def verdict(scored: dict[str, Any], name: str, rows: Labelled, metric: Metric) -> dict[str, Any]:
    """On the best pre-trained network, `name`, from whichever split has more rows."""
    enough = rows.test is not None and len(rows.test[1]) >= len(rows.held_out_target)
    split = "test" if enough else "validation"
    low, high = sorted(metric.sign * end for end in scored[split][name]["difference_interval"])
    outcome = "helped" if low > 0 else "hurt" if high < 0 else "unclear"
    return {"pretraining": outcome, "network": name, "split": split}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `pretrain_and_compare` returns. Print it.

    Attributes:
        summary: the contents of `summary.json`.
        model: the network that did best on the held-out labels, refitted on all of them. It has
            `predict` and `predict_proba`. None without labels.
        encoder: the best method's pre-trained encoder. It has `embed`, and `FineTuning` takes it.
        logdir: the run directory.
    """

    summary: dict[str, Any]
    model: Any
    encoder: Any
    logdir: Path | None

    def _entries(self, split: str) -> dict[str, Any]:
        summary = self.summary
        own = {
            f"{method}/{stage}": entry
            for method, results in summary["methods"].items()
            for stage, entry in results.get(split, {}).items()
        }
        shared = summary.get(split, {}).items()
        return own | {name: e for name, e in shared if name not in ("linear_probe", "finetune")}

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each model and split: the metric, and its difference from "supervised"."""
        import pandas as pd

        rows = [
            (name, split, e[self.summary["metric"]], *e["interval"], *_difference(e))
            for split in SPLITS
            for name, e in self._entries(split).items()
        ]
        columns = ["model", "split", self.summary.get("metric", "metric"), "low", "high"]
        return pd.DataFrame(
            rows, columns=[*columns, "difference", "difference_low", "difference_high"]
        )

    def _figure(self, value: float, low: float, high: float, signed: bool = False) -> str:
        percent = "accuracy" in self.summary["metric"]
        form = ("+" if signed else "") + (".1f" if percent else "#.4g")
        value, low, high = (x * (100 if percent else 1) for x in (value, low, high))
        return f"{value:{form}} ({low:{form}} to {high:{form}})"

    def _lines(self) -> Iterator[str]:
        summary = self.summary
        for name, results in summary["methods"].items():
            if "error" in results:
                yield f"{name} failed: {results['error']}"
            elif results["collapsed"]:
                yield f"{name} collapsed in pre-training."
        if "verdict" not in summary:
            yield f"Pre-trained on {summary['pretext_rows']:,} rows, with no labels."
            return
        metric = summary["metric"]
        used, held_out, folds, test = (summary["labels"][name] for name in COUNTS)
        headings = {
            "validation": f"{folds}-fold cross-validation on the {used:,} labels"
            if folds > 1
            else f"Validation on {held_out:,} of the {used:,} labels",
            "test": f"Test on {test:,} rows, after training on all {used:,} labels",
        }
        for split in (split for split in SPLITS if split in summary):
            rows = [("", f"{metric} (95% interval)", "minus from scratch")]
            for name, entry in self._entries(split).items():
                gap = self._figure(*_difference(entry), signed=True) if name != SCRATCH else ""
                rows.append((title(name), self._figure(entry[metric], *entry["interval"]), gap))
            yield f"{headings[split]}:\n{text_table(rows)}\n"
        yield from self._advice()

    def _advice(self) -> Iterator[str]:
        summary, found = self.summary, self.summary["verdict"]
        opening = {
            "helped": "Pre-training helped",
            "hurt": "Pre-training did harm",
            "unclear": "Pre-training made no clear difference",
        }[found["pretraining"]]
        entry = self._entries(found["split"])[found["network"]]
        yield (
            f"{opening}: against training from scratch, the {title(found['network'])} changes "
            f"{found['split']} {summary['metric']} by {self._figure(*_difference(entry), True)}."
        )
        if summary["best"] != summary["chosen"]:
            yield f"In validation, {title(summary['best'])} did better than every network."
        where = f", in {self.logdir / summary['model']}" if self.logdir else ""
        user = "predict.py and load_run use" if self.logdir else "Comparison.model is"
        network = "network trained from scratch" if summary["chosen"] == SCRATCH else None
        yield (
            f"{user} the best network in validation: the {network or title(summary['chosen'])}"
            f"{where}."
        )

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def _difference(entry: dict[str, Any]) -> tuple[float, float, float]:
    return (entry.get("difference", 0.0), *entry.get("difference_interval", (0.0, 0.0)))
