"""Classification and regression, apart from any training loop.

`task.Task` says what a model was trained to predict, and decodes its outputs. `targets` works that
out from a data set, and checks labels and weights. `inputs` checks the rows to predict for.
`scores` is the table of scores that training, `predict_file` and the comparison share.
`guessing` tells whether they beat a constant answer, and `augmentation` changes training images at
random.
"""
