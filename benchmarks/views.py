"""`pretrain_and_compare` with its defaults on images and series, over several seeds.

Pre-training reads no labels, so a set's second budget of labels reuses the encoder of its first.
Run again with the same --logdir, it skips the finished sets and seeds.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from pathlib import Path

ARCHIVE = (
    *("GunPoint", "ItalyPowerDemand", "OSULeaf", "ACSF1"),
    *("PLAID", "BasicMotions", "JapaneseVowels"),
)
# The folder under --data, and the budgets of labels.
SETS = {
    "MNIST": ("mnist", (600, 100)),
    "Fashion-MNIST": ("fashion-mnist", (600,)),
    **{name: (f"ucr_uea/{name}", (None, 0.1)) for name in ARCHIVE},
    "Imagenette": ("imagenette", (100,)),
}
COLUMNS = {
    "pretrained": "Pre-trained",
    "linear_probe": "Its probe",
    "finetune": "Its fine-tune",
    "supervised": "From scratch",
    "initial_probe": "Untrained probe",
    "rival": "Fixed features",
}


def compare(flags, name, seed):
    from trainalgo.algos import Execution, enable_compilation_cache, pretrain_and_compare
    from trainalgo.data import load_pool

    if (path := flags.logdir / f"{name}-{seed}.json").exists():
        return
    enable_compilation_cache()
    folder, budgets = SETS[name]
    dataset, earlier, summaries = load_pool(flags.data / folder), None, []
    for labels in budgets:
        start, quiet = time.process_time(), Execution(progress=False)
        result = pretrain_and_compare(
            None, dataset, from_run=earlier, labels=labels, seed=seed, execution=quiet
        )
        summaries.append(result.summary | {"seconds": time.process_time() - start})
        earlier = result.encoder
    path.write_text(json.dumps(summaries))
    print(f"{name}, seed {seed}: done", flush=True)


def accuracies(summary):
    """By column. The pre-trained network is the probe or the fine-tune, as the labels chose."""
    test = {name: 100 * entry["accuracy"] for name, entry in summary["test"].items()}
    chosen = summary["verdict"]["network"].rpartition("/")[2]
    return test | {"pretrained": test[chosen], "rival": test.get("hog", test.get("minirocket"))}


def row(*cells):
    print("|", " | ".join(cells), "|")


def tabulate(flags):
    row("Test accuracy, %", "Labels", *COLUMNS.values(), "Minus scratch", "CPU seconds")
    row(*["---"] * (len(COLUMNS) + 4))
    means = {}
    for name in flags.sets:
        paths = [flags.logdir / f"{name}-{seed}.json" for seed in range(flags.seeds)]
        by_seed = [json.loads(path.read_bytes()) for path in paths if path.exists()]
        for budget, summaries in enumerate(zip(*by_seed, strict=True)):
            found = [*map(accuracies, summaries)]
            mean = {key: statistics.mean(one[key] for one in found) for key in COLUMNS}
            cells = [f"{mean[key]:.1f}" for key in COLUMNS]
            cells[0] += (
                f" ± {statistics.stdev(f['pretrained'] for f in found):.1f}" if found[1:] else ""
            )
            gaps = ", ".join(f"{one['pretrained'] - one['supervised']:+.1f}" for one in found)
            slowest = max(summary["seconds"] for summary in summaries)
            row(name, str(summaries[0]["labels"]["used"]), *cells, gaps, f"{slowest:.0f}")
            means.setdefault(budget, []).extend([mean] * (name in ARCHIVE))
    for budget, some in means.items():
        if some:
            cells = (f"{statistics.mean(mean[key] for mean in some):.1f}" for key in COLUMNS)
            row(f"Mean of {len(some)} series", ("all", "a tenth")[budget], *cells, "", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--logdir", type=Path, default=Path("runs/views-benchmark"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    flags = parser.parse_args()
    flags.logdir.mkdir(parents=True, exist_ok=True)
    jobs = [(flags, name, seed) for seed in range(flags.seeds) for name in flags.sets]
    with multiprocessing.get_context("spawn").Pool(flags.jobs, maxtasksperchild=1) as pool:
        pool.starmap(compare, jobs, chunksize=1)
    tabulate(flags)
