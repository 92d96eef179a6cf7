"""The command-line programs. Each has a `main(argv)`; none is part of the Python interface."""

__all__: list[str] = []
