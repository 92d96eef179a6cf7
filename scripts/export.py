"""Write a trained model as a file that JAX alone can run."""

from dataclasses import dataclass
from typing import Literal

from trainalgo import algos
from trainalgo.scripts._shared.parsing import read_arguments
from trainalgo.scripts._shared.process import as_script, working


@dataclass(frozen=True)
class Flags:
    """Write a trained model with jax.export. It takes encoded features, in batches of any size."""

    run: str
    """A run directory."""
    out: str = "model.jax"
    """The file to write; its name ends in .jax."""
    platforms: tuple[Literal["cpu", "cuda", "rocm", "tpu"], ...] = ()
    """Where it is to run. Default: on this machine's kind of device."""


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags = read_arguments(Flags, argv, "trainalgo export")
        import jax

        run = algos.load_run(flags.run)
        with working("Exporting"):
            exported = run.export(flags.out, platforms=flags.platforms or None)
        args, named = jax.tree.unflatten(exported.in_tree, exported.in_avals)
        inputs = [a.str_short() for a in args] + [f"{k}={a.str_short()}" for k, a in named.items()]
        outputs = ", ".join(array.str_short() for array in exported.out_avals)
        print(f"Wrote {flags.out}: call({', '.join(inputs)}) gives {outputs}.")
        task = run.info.task
        if task and run.classes:
            print("The probabilities are of:", ", ".join(map(repr, run.classes)))
        if task and task.class_weights:
            factors = ", ".join(f"{weight:.6g}" for weight in task.class_weights)
            print(f"To decide as predict does, multiply them by the class weights: {factors}.")


if __name__ == "__main__":
    main()
