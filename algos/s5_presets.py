"""The parameter groups with which the S5 paper trains."""

from typing import Literal

from .engine.options import Group, check_amount, check_choice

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
