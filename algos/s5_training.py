"""How the S5 paper trains and tests: its parameter groups, and its test at a lower sample rate.

The module imports JAX only for that test, so that a command's flags can name `OptConfig`.
"""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trainalgo.data import Dataset

from .engine.options import Group, check_amount, check_choice

if TYPE_CHECKING:
    from .supervised import SupervisedTraining

OptConfig = Literal["standard", "BandCdecay", "BfastandCdecay", "noBCdecay"]


def s5_groups(
    learning_rate: float, opt_config: OptConfig = "standard", dt_global: bool = False
) -> tuple[Group, ...]:
    """`groups` for an algorithm whose model holds an `S5`.

    The eigenvalues, time steps and normalisation layers get `learning_rate` and no decay. What no
    group takes has the algorithm's rate and decay, and all follow its schedule.

    Args:
        opt_config: "standard" treats B like the eigenvalues, and "noBCdecay" B, C and D.
            "BandCdecay" gives B this rate with decay; "BfastandCdecay" leaves it to the algorithm.
        dt_global: leave the time steps to the algorithm too.
    """
    check_amount("learning_rate", learning_rate)
    check_choice("opt_config", opt_config, OptConfig)
    leaves = ["Lambda_*", *([] if dt_global else ["log_step"])]
    leaves += {"standard": ["B"], "noBCdecay": ["B", "C*", "D"]}.get(opt_config, [])
    patterns = (*(f"ssm/{leaf}" for leaf in leaves), "layer_*/norm")
    core = Group(patterns, learning_rate=learning_rate, weight_decay=0.0, name="ssm")
    if opt_config != "BandCdecay":
        return (core,)
    return core, Group("ssm/B", learning_rate=learning_rate, name="ssm_decayed")


def every_nth_step(split: dict[str, Any], stride: int) -> dict[str, Any]:
    """`split` decimated with no filter, as in the S5 paper. Each step keeps its `timesteps`."""
    timed = ("features", "timesteps", "padding_mask")
    thinned = {name: a[:, ::stride] if name in timed else a for name, a in split.items()}
    return thinned | ({"lengths": -(-split["lengths"] // stride)} if "lengths" in split else {})


def strided_scores(algo: "SupervisedTraining", stride: int) -> dict[str, dict[str, Any]]:
    """The test metrics on every `stride`-th step, without and with `step_rescale`."""
    from .runs.run_info import TASK
    from .supervised import SupervisedTraining

    data = Dataset(every_nth_step(algo.dataset["test"], stride), classes=algo.dataset.classes)
    tester = SupervisedTraining(
        None,
        data,
        algo.batch_size_of("test"),
        algo.model,
        params=algo.params,
        state=algo.state,
        task=algo.task,
        execution=algo.execution,
        label_smoothing=algo.label_smoothing,
    )
    tester.run_records[TASK] = algo.run_records[TASK]  # the target's scale, and the sigmoid
    scores = {}
    for suffix, factor in ("", 1), ("_rescaled", stride):
        tester.eval_model = algo.model.clone(step_rescale=algo.model.step_rescale * factor)
        metrics = tester.evaluate("train").items()
        scores[f"test_stride_{stride}{suffix}"] = {k: v for k, v in metrics if np.ndim(v) == 0}
    return scores
