"""Training behind scikit-learn's interface. `trainalgo.algos` exports the estimators."""
