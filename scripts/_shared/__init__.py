"""What the commands share. Their choices of model and settings are in `trainalgo.algos.recipes`.

`flags.py` declares the common flags, and `parsing.py` fills them from the command line and from a
config.json. `config.py` reads, writes and upgrades that file, and `help_page.py` prints `--help`.
`command.py` has the steps that a training command takes, and `results.py` its scores at the end.
`process.py` sets up the process, and turns errors and signals into exit statuses.
"""
