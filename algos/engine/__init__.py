"""What `TrainingAlgo` is made of. Private: import from `trainalgo.algos` instead."""
