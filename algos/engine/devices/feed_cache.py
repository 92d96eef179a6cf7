"""One feed for each split of an algorithm, made again when its data or settings change."""

import zlib

from trainalgo.data.loaders.streams import StreamSplit
from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import flat

from ..algorithm.interface import Algorithm
from ..step.spec import batches_per_step
from ..step.trees import Batch
from ..tracing.sharing import Pool
from .array_feeds import ArrayEvalFeed, ArrayTrainFeed
from .feeds import EvalFeed, FeedSettings, TrainFeed
from .joined_feeds import EmptyFeed, JoinedFeed
from .placement import placement_for
from .stream_feeds import StreamEvalFeed, StreamTrainFeed
from .whole_feeds import WholeEvalFeed, WholeTrainFeed, check_undivided


def drawn_splits(algo: Algorithm) -> dict[str, FeedSettings]:
    """The splits that a training step draws from, "train" first."""
    execution, count = algo.execution, batches_per_step(algo.phases())
    where = (execution.device_data_mb, placement_for(execution))
    drawn = {"train": FeedSettings(count * algo.batch_size, *where, algo.length_buckets, algo.seed)}
    for name, size in algo.side_batches.items():
        # A seed of its own, or a split as long as "train" would be paired with it row by row.
        drawn[name] = FeedSettings(count * size, *where, seed=algo.seed ^ zlib.crc32(name.encode()))
    return drawn


class FeedCache:
    def __init__(self, algo: Algorithm, pool: Pool) -> None:
        self._algo, self._pool = algo, pool
        self._drawn: dict[str, TrainFeed] = {}
        self._joined: JoinedFeed | None = None
        self._evaluated: dict[str, EvalFeed] = {}

    def has_own_place(self) -> bool:
        """Whether steps draw from a stream, whose place does not follow from the step."""
        names = ("train", *self._algo.side_batches)
        return any(isinstance(self._algo.fed_split(name), StreamSplit) for name in names)

    def train(self, step: int) -> TrainFeed:
        """A feed that is made at `step` for the same stream keeps the place of the one before."""
        feeds = {n: self._drawn_from(n, s, step) for n, s in drawn_splits(self._algo).items()}
        main, joined = feeds.pop("train"), self._joined
        if not feeds:
            return main
        if joined is None or (joined.main, joined.sides) != (main, feeds):
            joined = self._joined = JoinedFeed(main, feeds)
        return joined

    def _drawn_from(self, name: str, settings: FeedSettings, step: int) -> TrainFeed:
        split, old = flat(self._algo.fed_split(name)), self._drawn.get(name)
        if is_whole := isinstance(split, WholeBatches):
            check_undivided(self._algo, name)
        if old and old.serves(split, settings):
            return old
        feed: TrainFeed
        if isinstance(split, StreamSplit):
            kind = WholeTrainFeed if is_whole else StreamTrainFeed
            feed = kind(self._algo, split, settings, step)
            if step and isinstance(old, StreamTrainFeed) and old.stream is split:
                feed.take_over(old, step)
        elif split:
            pool = self._pool.setdefault(("resident rows", name), {})
            feed = ArrayTrainFeed(split, settings, pool)
        else:
            feed = EmptyFeed(split, settings)
        self._drawn[name] = feed
        return feed

    def evaluated(self, name: str, rows: Batch | None = None) -> EvalFeed:
        """The feed of the split `name`, or of other `rows` that go by that name."""
        algo, old = self._algo, self._evaluated.get(name)
        split, execution = flat(algo.fed_split(name) if rows is None else rows), algo.execution
        size = algo.batch_size_of(name)
        settings = FeedSettings(size, execution.device_data_mb, placement_for(execution))
        if old and old.serves(split, settings):
            return old
        if isinstance(split, StreamSplit):
            kind = WholeEvalFeed if isinstance(split, WholeBatches) else StreamEvalFeed
            self._evaluated[name] = kind(algo, split, settings)
        else:
            self._evaluated[name] = (ArrayEvalFeed if split else EmptyFeed)(split, settings)
        return self._evaluated[name]
