"""The figures of pretrained encoders. `speed` needs the extra `peers`.

python benchmarks/pretrained.py speed
python benchmarks/pretrained.py photographs IMAGENETTE_FOLDER
python benchmarks/pretrained.py spam SMSSpamCollection
"""

import argparse
import csv
import functools
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainalgo.scripts._shared.process import keep_freed_memory

IMAGES, TEXTS = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
TIMED = {
    IMAGES: 16,
    "google/vit-base-patch16-224": 8,
    "timm/resnet18.a1_in1k": 32,
    "timm/resnet50.a1_in1k": 16,
    TEXTS: 128,
    "google-bert/bert-base-uncased": 32,
}
TOKENS, ROUNDS, SEEDS = 64, 5, range(3)


def torch_contenders(encoder, rows):
    """PyTorch at several batch sizes and layouts, of which the quickest counts."""
    import torch
    import transformers

    from trainalgo.algos.pretrained.files import find_model

    network, x = encoder.network, torch.tensor(rows)
    if hasattr(network, "stages"):  # its time does not depend on the weights
        references = runpy.run_path(Path(__file__).parents[1] / "tests" / "encoder_references.py")
        model = references["torch_resnet"](list(network.stages), network.width, network.bottleneck)
        model = model.to(memory_format=torch.channels_last)
    else:
        model = transformers.AutoModel.from_pretrained(find_model(encoder.source).path).eval()
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x

    def run(size):
        with torch.inference_mode():
            return [model(batch) for batch in x.split(size)]

    return [functools.partial(run, size) for size in ((1, 4, 8) if x.ndim == 4 else (8, 32))]


def speed():
    keep_freed_memory()
    import jax

    from trainalgo.algos import load_pretrained
    from trainalgo.algos.pretrained.embedding import embed_block, in_blocks

    random = np.random.default_rng(0)
    for name, count in TIMED.items():
        encoder = load_pretrained(name)
        rows = random.integers(1000, 9000, (count, TOKENS))
        if size := encoder.image_size:
            rows = random.random((count, size, size, 3), np.float32)
        encode = functools.partial(embed_block, encoder, jax.device_put(encoder.weights()))
        contenders = [functools.partial(in_blocks, encode, {"features": rows})]
        contenders += torch_contenders(encoder, rows)
        seconds = np.zeros((ROUNDS + 1, len(contenders)))
        for turn in np.ndindex(seconds.shape):
            start = time.perf_counter()
            contenders[turn[1]]()
            seconds[turn] = time.perf_counter() - start
        ours, *theirs = seconds[1:].T  # the first round compiles
        ratios = min(theirs, key=np.median) / ours
        print(
            f"{name}: {count / np.median(ours):.1f} rows a second, {np.median(ratios):.2f} of "
            f"PyTorch's speed ({ratios.min():.2f} to {ratios.max():.2f})",
            flush=True,
        )


def trained(command, folder, *flags):
    """The test scores and seconds of a whole command."""
    program = [sys.executable, "-m", f"trainalgo.scripts.{command}", "--logdir", folder / "run"]
    start = time.perf_counter()
    subprocess.run([*program, *flags], check=True, capture_output=True)
    summary = json.loads((folder / "run" / "summary.json").read_text())
    return summary["test"], time.perf_counter() - start


def photographs(source, seed, folder):
    random = np.random.default_rng(seed)
    for kind in sorted((source / "train").iterdir()):
        (own := folder / "ten" / kind.name).mkdir(parents=True)
        for file in random.choice(sorted(kind.iterdir()), 10, replace=False):
            shutil.copy(file, own)
    flags = "--data", folder / "ten", "--test-data", source / "val", "--pretrained", IMAGES
    test, seconds = trained("train_supervised", folder, *flags)
    print(f"seed {seed}: accuracy {test['accuracy']:.3f} in {seconds:.0f} s", flush=True)


def spam(source, seed, folder):
    """The peer's penalty and class weights are chosen by cross-validation on the same labels."""
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    table = pd.read_csv(source, sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE)
    table = table.drop_duplicates("text")
    # The head's settings were chosen on the first 1,500 messages, so those are not scored.
    train, test = table.loc[:1499].sample(100, random_state=seed), table.loc[1500:]
    for name, part in (("train", train), ("test", test)):
        part.to_csv(folder / f"{name}.csv", index=False)
    flags = (
        "--data",
        folder / "train.csv",
        "--test-data",
        folder / "test.csv",
        "--pretrained",
        TEXTS,
    )
    ours, seconds = trained("train_sequence", folder, *flags)
    print(f"seed {seed}: accuracy {ours['accuracy']:.3f} in {seconds:.0f} s", end="")
    grid = {"C": [1, 10, 100, 1000], "class_weight": [None, "balanced"]}
    for analyzer, grams in (("word", (1, 1)), ("char_wb", (2, 5))):
        features = TfidfVectorizer(analyzer=analyzer, ngram_range=grams, sublinear_tf=True)
        peer = make_pipeline(features, GridSearchCV(LogisticRegression(max_iter=1000), grid))
        accuracy = peer.fit(train["text"], train["label"]).score(test["text"], test["label"])
        print(f"; TF-IDF of {analyzer} {accuracy:.3f}", end="")
    print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("speed", "photographs", "spam"))
    parser.add_argument("source", nargs="?", type=Path)
    given = parser.parse_args()
    if given.command == "speed":
        sys.exit(speed())
    from huggingface_hub.constants import HF_HOME

    with tempfile.TemporaryDirectory() as cache:  # empty, so that the first seed encodes all
        os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": cache}
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                globals()[given.command](given.source, seed, Path(folder))
