"""What the commands share. Their choices of model and settings are in `trainalgo.algos.recipes`.

`flags.py` declares the common flags, and `parsing.py` fills them from the command line and from a
config.json. `config.py` reads and writes that file, and `migrations.py` upgrades older ones.
`command.py` has the steps that every training command takes, and `summary.py` prints the results.
`process.py` turns errors and signals into exit statuses, and `allocator.py` tunes glibc's malloc.
"""
