"""Telling the user what is wrong with a loss, on the step's own functions.

`checks` is `algo.check()`, which tries a few rows before training. `non_finite` explains a run that
has diverged, and takes the uncompiled steps of `Execution(debug=True)`.
"""
