"""Training behind scikit-learn's interface. `trainalgo.algos` exports the estimators.

`classifier` wraps `SupervisedTraining`, and `transformer` a pretext method. `base` holds what they
share. Pickles name these modules and the estimators' attributes, so neither may be renamed.
"""
