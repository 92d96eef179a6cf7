"""The results as Markdown."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from contenders import CONTENDERS

from harness.targets import job_figures, ratios

JOB_COLUMNS = {
    "first_step": ("First step, {}, s", ".2f"),
    "total": ("Job, {}, s", ".2f"),
    "memory": ("Peak memory, {}, MiB", ",.0f"),
}


def spread(values: list[float], form: str = ".2f") -> str:
    """The median, with the range."""
    if len(values) < 2:
        return f"{values[0]:{form}}" if values else ""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def label(name: str, variant: str) -> str:
    return CONTENDERS[name].title + (f", {variant}" if variant else "")


def machine_section(report: dict[str, Any]) -> str:
    machine = report["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    peaks = ", ".join(f"{name} {rate:,.0f}" for name, rate in machine["matmul_gflops"].items())
    lines = [
        f"{machine['device']}, {machine['cores']} cores; {versions}.",
        f"Float32 matrix products, GFLOP/s: {peaks}. Figures are medians, with their range.",
        *(f"{CONTENDERS[n].title} is skipped: {why}." for n, why in report["skipped"].items()),
    ]
    return "\n".join(lines)


def workload_section(workload: dict[str, Any], peak_gflops: float) -> str:
    results, flops = workload["contenders"], workload["flops_per_step"]
    own, speeds, jobs = results.get("trainalgo", {}).get("steps_per_second", []), [], []
    for name in sorted(results, key=lambda name: name != "trainalgo"):
        result = results[name]
        rates, turns = result["steps_per_second"], result["turns"]
        form = ",.0f" if median(rates) >= 100 else ".1f"
        overall = sum(turn["steps"] for turn in turns) / sum(turn["seconds"] for turn in turns)
        speeds.append(
            [
                label(name, result["variant"]),
                spread(rates, form),
                f"{overall:{form}}",
                "" if name == "trainalgo" else spread(ratios(own, rates)),
                f"{median(rates) * flops / peak_gflops / 1e9:.0%}",
                f"{result['loss']:.4f}" + " **strays**" * result["loss_strays"],
            ]
        )
        if result["jobs"]:
            cells = [
                spread(job_figures(result, cache, figure), form)
                for figure, (_, form) in JOB_COLUMNS.items()
                for cache in ("cold", "warm")
            ]
            jobs.append([label(name, result["job_variant"]), *cells])
    header = ["Steps/s", "Over all turns", "trainalgo against it", "Share of peak", "Final loss"]
    parts = [
        f"## {workload['title']}",
        f"A step is {flops / 1e6:,.1f} MFLOP. The short job is {workload['job_steps']:,} steps, "
        f"from a loss of {workload['first_loss']:.4f}.",
        table(["Contender", *header], speeds),
    ]
    if jobs:
        titles = [title.format(c) for title, _ in JOB_COLUMNS.values() for c in ("cold", "warm")]
        parts.append(table(["Contender", *titles], jobs))
    return "\n\n".join(parts)


def targets_section(targets: list[dict[str, Any]]) -> str:
    rows = (
        [t["workload"], t["name"], spread(t["values"]), t["goal"], t["verdict"]] for t in targets
    )
    return "## Targets\n\n" + table(["Workload", "Target", "Measured", "Goal", "Verdict"], rows)
