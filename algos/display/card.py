"""What a run says of itself: one line for a terminal, and a card for a notebook."""

import dataclasses
import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.progress import BestSoFar
from .curves import Row, plot_curves, scalar_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Where early stopping names no metric, the card shows the first of these that the history has.
HEADLINES = ("accuracy", "fg_ari", "rmse", "loss")
LONGEST_VALUE, MOST_LATEST = 160, 6

# Text takes the page's colour, and the greys are translucent, so that any theme suits.
BOX = (
    "display:inline-block;max-width:46em;padding:.7em 1em;line-height:1.5;"
    "border:1px solid rgba(128,128,128,.45);border-radius:6px"
)
TRACK = "height:5px;margin:.4em 0 .6em;border-radius:3px;background:rgba(128,128,128,.25)"
FILL = "height:5px;border-radius:3px;background:#3b82f6"
LABEL = "flex:none;width:7em;opacity:.7"


@dataclass
class RunSummary:
    """Facts about an algorithm or a loaded run. Gathering them must not compile or block.

    Attributes:
        progress: in words, such as "epoch 3 of 10, step 60".
        share: of the budget that is spent, if that is known.
        kept: what early stopping found, if it is on.
        details: further lines of the card, by their label.
    """

    name: str
    model: Any
    parameters: int
    status: str
    progress: str
    share: float | None
    history: Sequence[Row]
    kept: BestSoFar | None
    logdir: Path | None
    details: dict[str, str] = field(default_factory=dict)


class NotebookDisplay:
    """Gives a `repr`, a notebook card and `plot` to a class that can summarise its run."""

    def _run_summary(self) -> RunSummary:
        raise NotImplementedError

    # A repr must never raise: debuggers and tracebacks also show objects that are half built.

    def __repr__(self) -> str:
        try:
            return _as_line(self._run_summary())
        except Exception:
            return f"<{type(self).__name__}>"

    def _repr_html_(self) -> str | None:
        try:
            return _as_card(self._run_summary())
        except Exception:
            return None  # the notebook falls back on the line

    def plot(self, *metrics: str) -> "Figure":
        """The curves of `history`, with a panel for each metric and a line for each split.

        `metrics` are names such as "accuracy", or columns such as "validation/loss". Default: the
        first twelve. It needs the `plot` extra.
        """
        summary = self._run_summary()
        return plot_curves(summary.history, summary.kept.epoch if summary.kept else None, metrics)


def _best_of(summary: RunSummary) -> BestSoFar | None:
    """Early stopping's choice, or else the best epoch by the first of `HEADLINES`."""
    if summary.kept and summary.kept.column and summary.kept.best is not None:
        return summary.kept
    names = dict.fromkeys(name for row in summary.history for name in row)
    held_out = [n for n in names if "/" in str(n) and not n.startswith("train")]
    held_out.sort(key=lambda name: not name.startswith("validation/"))
    ranked = [n for metric in HEADLINES for n in held_out if n.endswith(f"/{metric}")]
    for column in (*ranked, "train/loss"):
        best = BestSoFar()
        for row in summary.history:
            if column in row:
                best.consider(dict(row), column, "auto")
        if best.best is not None:
            return best
    return None


def _model_name(model: object) -> str:
    return type(unwrapped(model)).__name__


def _model_line(model: object) -> str:
    """The class, and the fields of a Linen module that are not at their defaults."""
    inner, fields = unwrapped(model), []
    for entry in dataclasses.fields(inner) if dataclasses.is_dataclass(inner) else ():
        value = getattr(inner, entry.name, None)
        items = value if isinstance(value, list | tuple) else [value]
        plain = all(isinstance(item, int | float | str | None) for item in items)
        if entry.name in ("parent", "name") or value is entry.default:
            continue
        if not plain:
            fields.append(f"{entry.name}={getattr(value, '__name__', type(value).__name__)}")
        elif repr(value) != repr(entry.default):
            fields.append(f"{entry.name}={value!r}")
    text = _model_name(model) + (f"({', '.join(fields)})" if fields else "")
    return text if inner is model else f"{text} in {type(model).__name__}"


def _latest(history: Sequence[Row]) -> str:
    values = scalar_metrics(history[-1]) if history else {}
    # Losses first, since a long list is cut.
    names = sorted(values, key=lambda name: not name.endswith("/loss"))
    shown = [name for name in names if not math.isnan(values[name]) or name.endswith("/loss")]
    return ", ".join(f"{name}\xa0{values[name]:.4g}" for name in shown[:MOST_LATEST])


def _as_line(summary: RunSummary) -> str:
    model = "" if summary.model is None else f"{_model_name(summary.model)}, "
    parts = [f"{model}{summary.parameters:,} parameters", f"{summary.status}, {summary.progress}"]
    if best := _best_of(summary):
        parts.append(f"best {best.column} {best.best:.4g}")
    return f"<{summary.name}: {'; '.join(parts)}>"


def _as_card(summary: RunSummary) -> str:
    lines = {
        "Model": "" if summary.model is None else _cut(_model_line(summary.model)),
        "Parameters": f"{summary.parameters:,}",
        **{label: _cut(text) for label, text in summary.details.items()},
        "Progress": summary.progress,
    }
    if best := _best_of(summary):
        kept = ", whose weights are kept" if best is summary.kept else ""
        lines["Best"] = f"{best.column} {best.best:.4g} at epoch {best.epoch}{kept}"
    lines |= {"Latest": _latest(summary.history), "Folder": str(summary.logdir or "")}
    # A <table> would be striped and aligned differently by each notebook front end.
    body = "".join(
        f'<div style="display:flex"><span style="{LABEL}">{html.escape(label)}</span> '
        f'<span style="overflow-wrap:anywhere">{_escaped(text)}</span></div>'
        for label, text in lines.items()
        if text
    )
    fill = "" if summary.share is None else f'<div style="{FILL};width:{summary.share:.0%}"></div>'
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{BOX}"><b>{_escaped(summary.name)}</b> '
        f'<span style="opacity:.7">· {_escaped(summary.status)}</span>'
        f'<div style="{TRACK}">{fill}</div>{body}</div>'
    )


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 1]}…"


def _escaped(text: str) -> str:
    """As HTML. Each dollar sign gets a tag, or a notebook would typeset a formula."""
    return html.escape(text).replace("$", "<span>$</span>")
