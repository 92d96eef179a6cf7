"""Every pretext method beside the baselines, at 1% of the labels, over several seeds.

The test rows are the same for every seed; the labels that stay, the folds and the weights differ.
Run again with the same --logdir, it skips the finished sets and seeds, or adds other methods.
"""

import argparse
import json
import multiprocessing
import statistics
from pathlib import Path

# The arguments of load_pool, under --data.
SETS = {
    "Adult": ("adult/adult.data", "adult/adult.test", None),
    "MNIST": ("mnist", None, None),
    "Covertype": ("covertype/covertype_subset.csv.gz", None, "Cover_Type"),
    "Higgs": ("higgs/higgs_subset.csv.gz", None, "label"),
}
BASELINES = {
    "supervised": "From scratch",
    "logistic_regression": "Logistic regression",
    "boosted_trees": "Boosted trees",
}


def results(logdir, name, seed):
    """One summary, with the methods of every invocation; the baselines are the first one's."""
    paths = sorted(logdir.glob(f"{name}-{seed}-*/summary.json"))
    summaries = [json.loads(path.read_bytes()) for path in paths]
    summaries.sort(key=lambda summary: "q_match" not in summary["methods"])
    return summaries[0] | {"methods": {k: v for s in summaries for k, v in s["methods"].items()}}


def compare(flags, name, seed):
    import jax

    from trainalgo.algos import Execution, pretext_encoder, pretrain_and_compare
    from trainalgo.data import load_pool

    # The methods share the programs of the probe and the fine-tune, and the seeds share all.
    jax.config.update("jax_compilation_cache_dir", str(flags.logdir / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    folder = flags.logdir / f"{name}-{seed}-{'+'.join(Path(algo).name for algo in flags.algo)}"
    if (folder / "summary.json").exists():
        return
    data, test, target = SETS[name]
    dataset = load_pool(flags.data / data, test and flags.data / test, target)
    budget = {key: value for key in ("steps", "folds") if (value := getattr(flags, key))}
    quiet = Execution(progress=False)
    result = pretrain_and_compare(
        None,
        dataset,
        flags.algo,
        model=pretext_encoder(),
        labels=0.01,
        seed=seed,
        execution=quiet,
        **budget,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "summary.json").write_text(json.dumps(result.summary))
    print(f"{name}, seed {seed}, on {jax.devices()[0].device_kind}: done", flush=True)


def cell(entries, field="accuracy", form=".1f"):
    values = [100 * entry[field] for entry in entries]
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{spread}" if values else "failed"


def tabulate(flags):
    runs = {n: [results(flags.logdir, n, seed) for seed in range(flags.seeds)] for n in flags.sets}

    def row(label, cells):
        print("|", " | ".join([label, *cells]), "|")

    def tested(summaries, method, stage):
        found = (summary["methods"][method] for summary in summaries)
        return [result["test"][stage] for result in found if "test" in result]

    methods = list(runs[flags.sets[0]][0]["methods"])
    row("Test accuracy, %", (f"{n}, {s[0]['labels']['used']} labels" for n, s in runs.items()))
    row("---", ["---"] * len(runs))
    for key, label in BASELINES.items():
        row(label, (cell([s["test"][key] for s in summaries]) for summaries in runs.values()))
    for method in methods:
        for stage, label in {"linear_probe": "probe", "finetune": "fine-tune"}.items():
            row(f"`{method}` {label}", (cell(tested(s, method, stage)) for s in runs.values()))
    gaps = (cell(tested(s, methods[0], "finetune"), "difference", "+.1f") for s in runs.values())
    row(f"`{methods[0]}` fine-tune minus scratch", gaps)
    for name, summaries in runs.items():
        for seed, summary in enumerate(summaries):
            for method, result in summary["methods"].items():
                if result.get("collapsed", True):
                    print(f"{method} on {name}, seed {seed}: {result.get('error', 'collapsed')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--logdir", type=Path, default=Path("runs/pretext-benchmark"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--algo", nargs="+", default=["all"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of pre-training; each budget needs its --logdir")
    parser.add_argument("--folds", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    flags = parser.parse_args()
    jobs = [(flags, name, seed) for seed in range(flags.seeds) for name in flags.sets]
    with multiprocessing.get_context("spawn").Pool(flags.jobs, maxtasksperchild=1) as pool:
        pool.starmap(compare, jobs, chunksize=1)
    tabulate(flags)
