"""The host's loop around the step.

`run_call` wraps one call of `run()`. At its first loop, `startup` claims the run directory.
`epochs` then opens and closes epochs around the user's body, and `watched_metrics` judges each.
`training` dispatches steps in chunks, and `evaluation` sums metrics over a split. Between chunks,
`saving` writes checkpoints and answers `signals`. `resumption` brings a loop back to where its run
left off, `replay` goes through an interrupted body without repeating its work, and `pins` keeps
the epochs that made objects which no file can hold. `manual_updates` serves loops by hand.
"""
