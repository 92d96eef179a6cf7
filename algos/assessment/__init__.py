"""How far to trust a model of a table: scores with intervals, beside two baselines, as a report.

`assessing.assess` scores one run, and `cross_validation` trains and scores a run for each fold.
`held_out` finds the rows that a model may be scored on, and those that it learned from. `rivals`
fits the baselines on the latter, and `importance` shuffles the former. `scores` gives the figures
and their intervals, and `diagnostics` the calibration, the confusion and the thresholds.
`result.Assessment` holds all that, and `wording` says it in words. `page` makes the HTML report,
from `output_views`, `markup` and `style`.
"""
