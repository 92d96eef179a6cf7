"""The user's algorithm object, as the engine sees it.

`interface.Algorithm` declares every setting and hook that the engine reads; `TrainingAlgo` extends
it, and no part of the engine sees more of that. `settings` checks a value that is assigned, and
`own_data` converts `dataset`. `step_spec` turns the object into the values that the pure step
takes. `reach` finds the user's code and variables that belong to its run, and `outside_loss` the
part of them that runs on the host.
"""
