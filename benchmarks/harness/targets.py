"""The project's targets for speed and memory, each as a ratio within a round or a repeat."""

import operator
from collections.abc import Iterator
from statistics import median
from typing import Any

from contenders import CONTENDERS, PEERS

TESTS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}
OVER_THE_FASTEST_PEER = {"small-mlp": 1.25, "small-cnn": 1.5}
OVER_LIGHTNING = {"small-mlp": 7.0}


def ratios(own: list[float], other: list[float]) -> list[float]:
    return [a / b for a, b in zip(own, other, strict=True)] if own and other else []


def job_figures(result: dict[str, Any], cache: str, figure: str) -> list[float]:
    return [job[cache][figure] for job in result.get("jobs", [])]


def target(workload: str, name: str, values: list[float], test: str, bound: float) -> Any:
    """The median decides. Without values, the target was skipped."""
    met = values and TESTS[test](median(values), bound)
    verdict = "met" if met else "missed" if values else "skipped"
    goal = f"{test} {bound:g}"
    return {"workload": workload, "name": name, "values": values, "goal": goal, "verdict": verdict}


def workload_targets(workload: str, results: dict[str, Any], portable: bool) -> Iterator[Any]:
    def speed(name: str) -> list[float]:
        return results.get(name, {}).get("steps_per_second", [])

    def job(name: str, cache: str, figure: str) -> list[float]:
        return job_figures(results.get(name, {}), cache, figure)

    def faster(name: str, bound: float, title: str = "") -> Any:
        label = f"Speed against {title}{CONTENDERS[name].title}"
        return target(workload, label, ratios(speed("trainalgo"), speed(name)), "at least", bound)

    yield faster("jax", 0.95)
    for name in PEERS if portable else ():
        yield faster(name, OVER_LIGHTNING.get(workload, 1) if name == "lightning" else 1)
    if workload in OVER_THE_FASTEST_PEER:
        fastest = max(PEERS, key=lambda name: median(speed(name) or [0]))
        yield faster(fastest, OVER_THE_FASTEST_PEER[workload], "the fastest peer, ")

    starts = ratios(job("trainalgo", "warm", "first_step"), job("trainalgo", "cold", "first_step"))
    yield target(workload, "Time to the first step, warm against cold", starts, "at most", 0.5)
    for name in PEERS if portable else ():
        times = ratios(job("trainalgo", "warm", "total"), job(name, "warm", "total"))
        yield target(workload, f"Warm job against {CONTENDERS[name].title}", times, "below", 1)
    for cache in ("cold", "warm"):
        memory = ratios(job("trainalgo", cache, "memory"), job("jax", cache, "memory"))
        yield target(workload, f"Peak memory against Bare JAX, {cache}", memory, "at most", 1.2)
