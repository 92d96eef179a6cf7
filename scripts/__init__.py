"""The command-line programs. Each has a `main(argv)`; none is part of the Python interface.

`cli.py` picks a command. A training command declares its flags and passes them to a recipe of
`trainalgo.algos`; `sweep.py` runs its steps many times. `configs/` holds the papers' settings.
Each command also runs as a file, outside any package, so these modules use no relative imports.
"""

__all__: list[str] = []
