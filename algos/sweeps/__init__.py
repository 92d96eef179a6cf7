"""Many runs of one algorithm on one compilation.

`members` lists the settings and seeds, and builds an algorithm for each. `run` trains them in turn,
or several at once through `vmapped`. `table` turns their scores into the result and `sweep.json`.
They reach an algorithm only through its public members and `algo.controls()`.
"""
