"""The `trainalgo` command: it hands its arguments to one of the scripts."""

import importlib
import sys

from trainalgo.algos.engine.errors import nearest

COMMANDS = {
    "train-supervised": "train a classifier or a regressor on a table or on images",
    "train-pretext": "pre-train on all rows, use the few labels, and say whether it helped",
    "train-slot-video": "find the objects in videos or stills with slot attention",
    "train-sequence": "train S5, FNet, a Transformer or AdaTape on series, audio or text",
    "sweep": "train many seeds and settings on one compilation, or find a learning rate",
    "runs": "list a folder of runs: the settings that differ, beside the scores",
    "predict": "apply a trained run to a new file",
    "export": "write a trained model as a file that JAX alone can run",
}


def main(argv: list[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: trainalgo COMMAND [--help] [FLAGS]\n")
        print("\n".join(f"  {name:18}  {purpose}" for name, purpose in COMMANDS.items()))
    elif command in COMMANDS:
        importlib.import_module(f"trainalgo.scripts.{command.replace('-', '_')}").main(arguments)
    else:
        sys.exit(f"error: there is no command {command!r}. {nearest(command, COMMANDS)}")


if __name__ == "__main__":
    main()
