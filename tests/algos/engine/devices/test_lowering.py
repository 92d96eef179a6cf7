"""Each family's step, lowered for CUDA and TPU on eight abstract devices."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from encoder_references import FOLDER
from jax._src.interpreters.mlir import make_ir_context
from jax.extend.mlir import ir
from lowering import BACKENDS, AbstractStep, Lowered
from support import ROOT, Regression, make

from trainalgo import algos
from trainalgo.algos import Aux, Optimization, Phase
from trainalgo.algos.pretext import METHODS
from trainalgo.algos.recipes.pretext import default_encoder, pretext_encoder
from trainalgo.data import Dataset, SequencePreprocessing
from trainalgo.scripts import train_sequence, train_slot_video, train_supervised

ROWS = 4


def labelled(shape, classes=10, dtype=np.float32, **more):
    split = {"features": np.zeros((ROWS, *shape), dtype), "target": np.arange(ROWS) % 2, **more}
    return Dataset(split, split, split, classes=range(classes))


def sequences(kind, length, classes, *, pairs=False, **fields):
    """Sequences of varying length, but for pixels and parity."""
    ragged, pair = kind not in ("pixels", "parity"), (2,) * pairs
    lengths = {"lengths": np.full((ROWS, *pair), length, np.int32)} if ragged else {}
    if "channels" in fields:
        data = labelled((length, fields["channels"]), classes, **lengths)
    else:
        data = labelled((*pair, length), classes, np.int32, **lengths)
    fields |= {"pairs": "apart", "text": ("a", "b")} if pairs else {}
    data.preprocessing = SequencePreprocessing(kind, length, ragged=ragged, **fields)
    return data


def clips(frames, side, objects):
    shape = (ROWS, frames, side, side)
    split = {
        "features": np.zeros((*shape, 3), np.uint8),
        "segmentations": np.zeros(shape, np.uint8),
        "boxes": np.zeros((ROWS, frames, objects, 4), np.float32),
    }
    return Dataset(split | ({"flow": np.zeros((*shape, 3), np.uint8)} if frames > 1 else {}))


def on_patches(frames, grid):
    """For the tiny backbone, whose patches have 8 pixels and 16 channels."""
    split = clips(frames, 8 * grid, 10)["train"]
    return Dataset(split | {"patches": np.zeros((ROWS, frames, grid, grid, 2, 16), np.float16)})


def command(script, arguments, data):
    flags = script.with_defaults(script.read_flags(arguments.split()), data)
    flags = replace(flags, pretrained=flags.pretrained and str(FOLDER / "dinov2"))
    return script.build(flags, data, None)


def pretext(method):
    shape = {"mae": (32, 32, 3), "simclr": (32, 32, 3), "ts2vec": (100, 2)}.get(method, (20,))
    data = Dataset(np.random.default_rng(0).random((256, *shape), np.float32))
    encoder = pretext_encoder(default_encoder(data, [method]), dataset=data)
    return getattr(algos, METHODS[method])(None, data, 256, encoder)


TEXT = functools.partial(sequences, "text", vocabulary=32_000, special_tokens=4)
FAMILIES = {
    "mlp": (train_supervised, lambda: labelled((200,))),
    "ensemble": (train_supervised, lambda: labelled((20,))),
    "resmlp": (train_supervised, lambda: labelled((200,))),
    "cnn": (train_supervised, lambda: labelled((64, 64, 3))),
    "resnet": (train_supervised, lambda: labelled((32, 32, 3))),
    "vit": (train_supervised, lambda: labelled((28, 28, 1))),
    "s5": (train_sequence, lambda: sequences("pixels", 784, 10, channels=1)),
    "fnet": (train_sequence, lambda: TEXT(128, 2)),
    "transformer": (train_sequence, lambda: TEXT(48, 2)),
    "adatape": (train_sequence, lambda: TEXT(128, 2)),
    "conditioned": (train_slot_video, lambda: clips(6, 32, 3)),
    "unconditioned": (train_slot_video, lambda: clips(1, 32, 3)),
}
# Each config's command, and data of the shapes that its paper trains on.
PAPERS = {
    "adatape-imagenet": (train_supervised, lambda: labelled((224, 224, 3), 1000)),
    "adatape-parity": (train_sequence, lambda: sequences("parity", 32, 2, vocabulary=3)),
    "fnet-base": (train_sequence, lambda: TEXT(512, 2)),
    "s5-smnist": (train_sequence, lambda: sequences("pixels", 784, 10, channels=1)),
    "s5-listops": (train_sequence, lambda: sequences("listops", 2000, 10, vocabulary=20)),
    "s5-retrieval": (train_sequence, lambda: TEXT(4000, 2, pairs=True, vocabulary=260)),
    "s5-speech": (train_sequence, lambda: sequences("audio", 16_000, 35, channels=1)),
    "savi-movi": (train_slot_video, lambda: clips(24, 64, 23)),
    "isa-tetrominoes": (train_slot_video, lambda: clips(1, 35, 3)),
    "isa-clevr": (train_slot_video, lambda: clips(1, 128, 10)),
    "slot-attention-clevr6": (train_slot_video, lambda: clips(1, 128, 6)),
    "dinosaur-movi-c": (train_slot_video, lambda: on_patches(1, 16)),
    "videosaur-ytvis": (train_slot_video, lambda: on_patches(24, 16)),
    "slotcontrast-movi-c": (train_slot_video, lambda: on_patches(24, 24)),
}


def paper(name, devices=8, flags=""):
    """On as many of `devices` as divide its batch."""
    script, data = PAPERS[name]
    arguments = f"--config {name} {flags}"
    devices = np.gcd(devices, script.read_flags(arguments.split()).batch_size)
    return AbstractStep(lambda: command(script, arguments, data()), int(devices))


def problems(step):
    return {platform: step.lower(platform).problems() for platform in BACKENDS}


NONE = {"cuda": [], "tpu": []}


def slow_but(quick, names):
    return [name if name == quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("model", slow_but("mlp", FAMILIES))
def test_each_model_of_the_commands(model):
    script, data = FAMILIES[model]
    arguments = f"--model {model} --batch-size 64"
    arguments += " --random-crop 0.1 --random-flip --mixup 0.2" * (model == "cnn")
    assert problems(AbstractStep(lambda: command(script, arguments, data()))) == NONE


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_pretext_method(method):
    assert problems(AbstractStep(lambda: pretext(method))) == NONE


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_each_paper_at_its_real_size(name):
    assert problems(paper(name)) == NONE


@pytest.mark.slow
def test_savi_fits_one_device_in_microbatches_and_in_evaluation():
    def oversized(flags):
        return paper("savi-movi", 1, flags).lower("cuda").largest[0] >= 2**31

    rows = train_slot_video.read_flags(["--config", "savi-movi"]).eval_batch_size
    assert oversized("--microbatches 1")
    assert not oversized("")
    assert not oversized(f"--microbatches 1 --batch-size {rows}")  # a slice is as long as a window


@pytest.mark.parametrize("name", PAPERS)
def test_eight_devices_divide_each_papers_microbatch(name):
    flags = PAPERS[name][0].read_flags(["--config", name])
    parts = flags.optimization.microbatches
    assert parts == 1 or flags.batch_size % (8 * parts) == 0


def test_no_paper_is_left_out():
    assert PAPERS.keys() == {path.stem for path in (ROOT / "scripts" / "configs").glob("*.json")}


def with_loss(extra, devices=8, **options):
    """The step of a linear model on 64 rows, whose loss adds `extra` of its outputs `[rows]`."""

    class Extended(Regression):
        def _loss(self, params, state, batch, ctx):
            out, state = self.apply(params, state, ctx, batch["features"])
            return (out**2).mean() + extra(jax.lax.stop_gradient(out[:, 0])), Aux(state)

    return AbstractStep(lambda: make(Extended, batch_size=64, **options), devices)


def spread_to(width):
    return lambda rows: jnp.sin(rows[:, None] * jnp.arange(width)).sum()


def test_a_tensor_is_oversized_by_its_share_on_one_device():
    assert with_loss(spread_to(2**28 - 1)).lower("cuda").problems() == []
    (found,) = with_loss(spread_to(2**28)).lower("cuda").problems()
    assert found.startswith("oversized tensor: 2,147,483,648 elements on a device")


@pytest.mark.slow
def test_a_tensor_without_rows_is_whole_on_every_device():
    step = with_loss(lambda rows: spread_to(2**16)(rows.sum() * jnp.ones(2**15)))
    assert [found[0][:9] for found in problems(step).values()] == ["oversized"] * 2


@pytest.mark.parametrize("parts", slow_but(8, [2, 8]))
def test_each_microbatch_is_divided_among_all_devices(parts):
    step = with_loss(spread_to(1000), optimization=Optimization(microbatches=parts))
    assert step.lower("cuda").largest[0] == 64 // parts // 8 * 1000


def on_the_host(rows):
    jax.debug.callback(print, rows)
    return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), rows.dtype), rows)


def until_small(rows):
    return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, rows.sum())


def over_time(rows):
    return jax.lax.scan(lambda x, _: (jnp.sin(x), None), rows, length=100)[0].sum()


def branching(rows):
    return jax.lax.cond(rows.sum() > 0, jnp.sum, jnp.max, rows)


@pytest.mark.parametrize("platform", slow_but("cuda", BACKENDS))
def test_stray_loops_are_found_and_a_gpus_branches(platform):
    step = with_loss(lambda rows: until_small(rows) + over_time(rows) + branching(rows))
    expected = ["stray loop: no static count", "stray loop: 100 turns"]
    expected += ["host transfer: the predicates of 1 branches"] * (platform == "cuda")
    assert step.lower(platform).problems() == expected


def test_callbacks_are_found():
    expected = ["host transfer: debug_callback", "host transfer: pure_callback"]
    assert problems(with_loss(on_the_host)) == dict.fromkeys(BACKENDS, expected)


def test_infeed_and_outfeed_are_found():
    """JAX has no function for them, but a library's primitive can lower to them."""
    text = """func.func @main(%a: !stablehlo.token) {
      %b:2 = "stablehlo.infeed"(%a) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
      %c = "stablehlo.outfeed"(%b#0, %b#1) : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
      return
    }"""
    found = Lowered("tpu", 1)
    with make_ir_context():
        found.read(ir.Module.parse(text), 8)
    assert found.problems() == ["host transfer: infeed", "host transfer: outfeed"]


@pytest.mark.slow
def test_a_gpu_would_wait_in_the_compiled_loop():
    found = with_loss(jnp.sum).lower("cuda", "compiled")
    assert found.problems() == ["stray loop: no static count"]


class TwoPhases(Regression):
    def phases(self):
        return [Phase("often", self._loss), Phase("rarely", self._loss, every=3)]


@pytest.mark.slow
def test_buckets_and_a_rare_phase_cost_a_gpu_one_wait_each():
    assert AbstractStep(lambda: make(TwoPhases)).lower("cuda").branches == 1
    data = TEXT(128, 2)
    data["train"]["lengths"][:] = [20, 50, 90, 128]
    step = AbstractStep(lambda: command(train_sequence, "--model-args depth=1", data))
    assert len(step.algo._engine.run.feed().edges) == 3
    assert step.lower("cuda").branches == 1
