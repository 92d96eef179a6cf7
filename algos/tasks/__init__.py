"""Classification and regression, apart from any training loop.

`task.Task` says what a model was trained to predict, and decodes its outputs. `targets` works that
out from a data set, and checks tokens, labels and weights. `row_weights` says how much each row of
a batch counts.

`folds` deals rows into folds, and `calibration` fits probabilities and intervals to what is
predicted for them. `scores` is the one table of scores, and `resampling` gives them intervals.
`guessing` tells whether they beat a constant answer, and `baselines` fits stronger rivals.
"""
