"""Draws the README's picture from two real runs, in about a minute.

python benchmarks/picture.py docs/run.png
"""

import argparse
import io

from PIL import Image

from trainalgo.algos import (
    EarlyStopping,
    Schedule,
    SlotAttentionTraining,
    SupervisedTraining,
    plot_confusion,
    plot_slots,
)
from trainalgo.data import VideoOptions, load_dataset, load_videos
from trainalgo.models import MLP, SlotModel

HEIGHT, GAP, COLORS = 640, 32, 256


def classifier():
    """As in the first notebook."""
    data, model = load_dataset("digits"), MLP(10, hidden=(128,), dropout=0.1)
    options = {"learning_rate": 3e-3, "epochs": 30, "early_stopping": EarlyStopping()}
    return SupervisedTraining(None, data, 64, model, **options)


def slots():
    """As in the last."""
    options = VideoOptions(
        clips=1024, size=24, frames=3, validation_share=1 / 32, test_share=1 / 32
    )
    return SlotAttentionTraining(
        None,
        load_videos("sprites", options=options),
        8,
        SlotModel(iterations=1, predictor_heads=0),
        optimizer="muon",
        learning_rate=8e-3,
        schedule=Schedule("cosine", warmup_steps=50),
        steps=1200,
        steps_per_epoch=100,
        sampled_pixels=128,
    )


def rendered(figure):
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=HEIGHT / figure.get_figheight())
    return Image.open(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", help="a .png file")
    out = parser.parse_args().out
    digits, sprites = classifier(), slots()
    for algo in (digits, sprites):
        algo.run()
    figures = [digits.plot("loss"), plot_confusion(digits, "test")]
    figures.append(plot_slots(sprites, "test", clips=3))
    for figure, width in zip(figures, (4.2, 3.9, 4.9), strict=True):
        figure.set_size_inches(width, 3.9)  # one height, so that their type is of one size
    parts = [rendered(figure) for figure in figures]
    picture = Image.new("RGB", (sum(part.width + GAP for part in parts) - GAP, HEIGHT), "white")
    left = 0
    for part in parts:
        picture.paste(part, (left, 0))
        left += part.width + GAP
    picture.quantize(COLORS, Image.Quantize.MAXCOVERAGE).save(out, optimize=True)


if __name__ == "__main__":
    main()
