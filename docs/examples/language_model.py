"""A character language model on Python's own help texts, evaluated every so many steps."""

import math
from pydoc_data.topics import topics

import flax.linen as nn
import numpy as np
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import Dataset


class CharacterGRU(nn.Module):
    @nn.compact
    def __call__(self, characters):
        """From ASCII codes `[batch, time]` to the next one's logits, `[batch, time, 128]`."""
        return nn.Dense(128)(nn.RNN(nn.GRUCell(64))(nn.Embed(128, 24)(characters)))


class LanguageModel(TrainingAlgo):
    evaluate_every_steps = 100

    def _loss(self, params, state, batch, ctx):
        text = batch["features"]
        logits, state = self.apply(params, state, ctx, text[:, :-1])
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])
        return nats.mean(), Aux(state, {"bits_per_character": nats / math.log(2)})

    def run(self):
        for _ in self.epoch_loop():
            self.train_steps(self.evaluate_every_steps)
            self.evaluate("validation", batches=8)
        return self.params, self.state

    def complete(self, prompt, length=200):
        random, text = np.random.default_rng(0), list(prompt.rjust(32).encode("ascii"))
        for _ in range(length):
            logits = self.infer(np.array([text[-32:]]))[0, -1]
            text.append((logits + random.gumbel(size=128)).argmax())
        return bytes(text).decode().lstrip()


def build(logdir, steps=800, **options):
    # Some topics quote others, so each line is kept once: held-out text must be new.
    lines = dict.fromkeys(line.strip() for line in "\n".join(topics.values()).splitlines())
    codes = np.frombuffer(" ".join(" ".join(lines).split()).encode("ascii", "ignore"), np.uint8)
    rows = codes[: len(codes) // 33 * 33].reshape(-1, 33).astype(np.int32)
    data = Dataset.from_arrays(rows, validation_share=0.05, test_share=0.05)
    options |= {"learning_rate": 2e-2, "schedule": "cosine", "steps": steps}
    return LanguageModel(logdir, data, 32, CharacterGRU(), **options)


if __name__ == "__main__":
    algo = build("runs/language_model")
    algo.run()
    print(algo.evaluate("test"), algo.complete("The value of "), sep="\n")
