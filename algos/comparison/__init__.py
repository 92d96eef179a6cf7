"""Pre-training, then every use of the labels, beside baselines.

`compare` checks the arguments, and has `rows` choose what is trained on and held out. It then goes
through the stages: each method's pre-training; the `networks` that learn from the labels, which are
tuned by `search` or solved as `probes`; and the `baselines`, on the `features` that suit the data.
`stages` keeps each result in the folder, so that a comparison resumes, and `identity` says whether
the folder holds this comparison. `scoring` chooses among predictions and gives intervals, and
`report` words the results.
"""
