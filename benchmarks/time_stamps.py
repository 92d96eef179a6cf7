"""R² on the last fifth of a CSV file in time order: train_supervised beside boosted trees.

The script gets the file as it is. The trees get its numeric columns, with and without the hour and
weekday, and are fitted on the first four fifths with scikit-learn's defaults.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score

from trainalgo.algos import predict_file
from trainalgo.scripts import train_supervised


def default_run(early, late, target, seed):
    """Its predictions for the rows `late`, after training on `early`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        early.to_csv(data := Path(folder) / "early.csv", index=False)
        flags = {"data": data, "target": target, "seed": seed, "logdir": f"{folder}/run"}
        train_supervised.main([*(f"--{flag}={v}" for flag, v in flags.items()), "--test-share=0"])
        return predict_file(flags["logdir"], late.drop(columns=target))["prediction"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--time", help="the column of time stamps; default: the first")
    parser.add_argument("--target", help="default: the last column")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    table = pd.read_csv(flags.data)
    target, cut = flags.target or table.columns[-1], len(table) * 4 // 5
    when = pd.to_datetime(table[flags.time or table.columns[0]]).dt
    numbers = table.drop(columns=target).select_dtypes("number")
    numbers["time"] = (when.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds()

    found = {"train-supervised": default_run(table[:cut], table[cut:], target, flags.seed)}
    for title, features in {
        "Boosted trees with the hour and weekday": numbers.assign(h=when.hour, d=when.day_of_week),
        "Boosted trees without them": numbers,
    }.items():
        trees = HistGradientBoostingRegressor(random_state=flags.seed)
        found[title] = trees.fit(features[:cut], table[target][:cut]).predict(features[cut:])
    print(f"| On the last {len(table) - cut:,} of {len(table):,} rows | R² |\n|---|---|")
    for title, predictions in found.items():
        print(f"| {title} | {r2_score(table[target][cut:], predictions):.3f} |")


if __name__ == "__main__":
    main()
