"""One feed for each split of an algorithm, made again when its data or settings change."""

from trainalgo.data.loaders.streams import StreamSplit

from ..algorithm.interface import Algorithm
from ..step.trees import Batch
from ..tracing.sharing import Pool
from .array_feeds import ArrayEvalFeed, ArrayTrainFeed
from .feeds import EvalFeed, FeedSettings, TrainFeed
from .placement import placement_for
from .stream_feeds import StreamEvalFeed, StreamTrainFeed


class FeedCache:
    def __init__(self, algo: Algorithm, pool: Pool) -> None:
        self._algo, self._pool = algo, pool
        self._train: TrainFeed | None = None
        self._evaluated: dict[str, EvalFeed] = {}

    def _settings(self, batch_size: int, length_buckets: int = 1) -> FeedSettings:
        execution = self._algo.execution
        placement = placement_for(execution)
        return FeedSettings(batch_size, execution.device_data_mb, placement, length_buckets)

    def has_own_place(self) -> bool:
        """Whether the training split is a stream, whose place does not follow from the step."""
        return isinstance(self._algo.fed_split("train"), StreamSplit)

    def train(self, step: int) -> TrainFeed:
        """A feed that is made at `step` for the same stream keeps the place of the one before."""
        algo = self._algo
        split = algo.fed_split("train")
        settings = self._settings(algo.batch_size, algo.length_buckets)
        if not (self._train and self._train.serves(split, settings)):
            self._train = self._new_train_feed(split, settings, step)
        return self._train

    def _new_train_feed(self, split: Batch, settings: FeedSettings, step: int) -> TrainFeed:
        if not isinstance(split, StreamSplit):
            return ArrayTrainFeed(split, settings, self._algo.seed, self._pool)
        feed, old = StreamTrainFeed(self._algo, split, settings, step), self._train
        if step and isinstance(old, StreamTrainFeed) and old.stream is split:
            feed.take_over(old, step)
        return feed

    def evaluated(self, name: str) -> EvalFeed:
        split, settings = self._algo.fed_split(name), self._settings(self._algo.batch_size_of(name))
        if not (name in self._evaluated and self._evaluated[name].serves(split, settings)):
            self._evaluated[name] = (
                StreamEvalFeed(self._algo, split, settings)
                if isinstance(split, StreamSplit)
                else ArrayEvalFeed(split, settings)
            )
        return self._evaluated[name]
