"""`Comparison`: the results as data, as a table and in words."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.errors import listed
from ..engine.progress import direction
from ..engine.reporting.text_tables import text_table
from ..tasks.resampling import FEWEST_RARE, has_two_classes
from .rows import LabelledRows
from .scoring import Metric
from .stages import Outcome

if TYPE_CHECKING:
    import pandas as pd

SCRATCH, INITIAL = "supervised", "initial_probe"
TITLES = {
    "linear_probe": "linear probe",
    "finetune": "fine-tune",
    SCRATCH: "from scratch",
    INITIAL: "probe before pre-training",
    "minirocket": "MiniRocket",
    "hog": "oriented gradients",
    "logistic_regression": "logistic regression",
    "ridge_regression": "ridge regression",
    "boosted_trees": "boosted trees",
}
SPLITS = ("validation", "test")
VERDICTS = {"helped": "helped", "hurt": "did harm", "unclear": "made no clear difference"}
HELD_OUT_BY = {"time": ", trained on earlier rows", "group": ", with groups and copies kept whole"}
COUNTS = ("used", "held_out", "folds", "test")


def title(name: str) -> str:
    """The label in a table for an outcome's name, such as "q_match/finetune" or "supervised"."""
    method, _, stage = name.rpartition("/")
    return f"{method} {TITLES[stage]}".strip()


def reference_in(names: Container[str]) -> str:
    """What differences are taken from: for a published encoder, which has no scratch, its probe."""
    return SCRATCH if SCRATCH in names else INITIAL


def score_all(outcomes: dict[str, Outcome], rows: LabelledRows, metric: Metric) -> dict[str, Any]:
    """The scores and intervals by split, then by the name of each outcome."""
    reference = reference_in(outcomes)
    held_out = {name: outcome.held_out for name, outcome in outcomes.items()}
    truth, groups = rows.held_out_target, rows.ties.among(np.concatenate(rows.folds)).groups
    scored = {"validation": metric.report(held_out, truth, reference, groups)}
    if rows.test:
        tested = {name: outcome.test for name, outcome in outcomes.items()}
        scored["test"] = metric.report(tested, rows.test[1], reference, rows.test_groups)
    return scored


def verdict(
    scored: dict[str, Any], name: str, rows: LabelledRows, metric: Metric
) -> dict[str, Any]:
    """Whether `name`, the best pre-trained network, beat the reference.

    The test decides if it can. Validation chose that network, and pre-training saw its rows, so
    validation favours pre-training.
    """
    truths = {"test": rows.test[1]} if rows.test else {}
    truths["validation"] = rows.held_out_target
    usable = [
        split
        for split, truth in truths.items()
        if (rows.kind == "regression" or has_two_classes(truth))
        and np.isfinite(scored[split][name]["difference_interval"]).all()
    ]
    if not usable:
        return {"pretraining": "unknown", "network": name, "split": None}
    split = usable[0]
    low, high = sorted(metric.sign * end for end in scored[split][name]["difference_interval"])
    outcome = "helped" if low > 0 else "hurt" if high < 0 else "unclear"
    return {"pretraining": outcome, "network": name, "split": split}


def cautions(scored: dict[str, Any], chosen: str, rows: LabelledRows, metric: Metric) -> list[str]:
    """Sentences that warn against misreading the tables."""
    found, entries = [], scored["validation"]
    values = {name: metric.sign * entry[metric.name] for name, entry in entries.items()}
    networks = (name for name in values if "/" in name or name in (SCRATCH, INITIAL))
    best = max(values[chosen], *map(values.__getitem__, networks))
    if not rows.can_tune and INITIAL in entries:
        found.append(
            "The labels are too few to choose by, so nothing is tuned and a probe is kept."
        )
    elif better := [title(name) for name, value in values.items() if value > best]:
        found.append(f"In validation, {' and '.join(better)} did better than every network.")
    if chosen == INITIAL and SCRATCH in entries:
        found.append("In validation, no network beat the probe before pre-training.")
    if rows.kind == "regression":
        return found
    classes, counts = rows.data.classes or (), np.bincount(rows.held_out_target)
    if metric.name == "accuracy" and best <= counts.max() / counts.sum():
        found.append(
            f"No network beats always answering {classes[counts.argmax()]!r}. With a rare class, "
            "compare by the metric balanced_accuracy or roc_auc, and label more of it."
        )
    if rows.test and (absent := [c for i, c in enumerate(classes) if i not in rows.test[1]]):
        found.append(f"The test has no row of {listed(map(repr, absent))}.")
    return found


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
        columns += ["difference", "difference_low", "difference_high"]
        return pd.DataFrame(rows, columns=columns)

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
        yield from self._advice()
        metric = summary["metric"]
        used, held_out, folds, test = (summary["labels"][name] for name in COUNTS)
        headings = {
            "validation": f"{folds}-fold cross-validation on the {used:,} labels"
            if folds > 1
            else f"Validation on {held_out:,} of the {used:,} labels",
            "test": f"Test on {test:,} rows, after training on all {used:,} labels",
        }
        headings["validation"] += HELD_OUT_BY.get(summary["labels"].get("held_out_by"), "")
        better = "" if direction(metric, "auto") > 0 else "; lower is better"
        for split in (split for split in SPLITS if split in summary):
            entries = self._entries(split)
            if np.isnan([entry[metric] for entry in entries.values()]).all():
                yield f"\n{headings[split]}: {metric} is undefined, since their targets are alike."
                continue
            reference = reference_in(entries)
            rows = [("", f"{metric} (95% interval{better})", f"minus {title(reference)}")]
            for name, entry in entries.items():
                gap = self._figure(*_difference(entry), signed=True) if name != reference else ""
                rows.append((title(name), self._figure(entry[metric], *entry["interval"]), gap))
            yield f"\n{headings[split]}:\n{text_table(rows)}"

    def _advice(self) -> Iterator[str]:
        summary, found = self.summary, self.summary["verdict"]
        if found["split"] is None:
            yield (
                "Whether pre-training helped cannot be told: that takes scores that are defined, "
                f"and for classes {FEWEST_RARE} held-out rows of each of two."
            )
        else:
            gap = _difference(self._entries(found["split"])[found["network"]])
            rival = (
                "training from scratch"
                if SCRATCH in summary["validation"]
                else "the published encoder"
            )
            yield (
                f"Pre-training {VERDICTS[found['pretraining']]}: against {rival}, "
                f"the {title(found['network'])} changes {found['split']} {summary['metric']} by "
                f"{self._figure(*gap, signed=True)}."
            )
        yield from summary["cautions"]
        where = f", in {self.logdir / summary['model']}" if self.logdir else ""
        user = "trainalgo predict and load_run use" if self.logdir else "Comparison.model is"
        network = "network trained from scratch" if summary["chosen"] == SCRATCH else None
        split = "test" if "test" in summary else "validation"
        entry = self._entries(split)[summary["chosen"]]
        score = self._figure(entry[summary["metric"]], *entry["interval"])
        yield (
            f"{user} the {network or title(summary['chosen'])}{where}. Its {split} "
            f"{summary['metric']} is {score}."
        )

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def _difference(entry: dict[str, Any]) -> tuple[float, float, float]:
    return (entry.get("difference", 0.0), *entry.get("difference_interval", (0.0, 0.0)))
