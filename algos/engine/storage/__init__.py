"""What is on disk, and whether it belongs to this run.

`run_directory` locks and claims a folder, and holds its `checkpoints`: numbered folders of
`json_values` and `array_files` that share their `frozen_arrays`, written through `files`.
`run_state_format` turns a `RunState` into their entries and back, with the `containers` around its
arrays and `saved_values` for the part that lives in Python. `identity` records what makes a run
this run, `differences` compares two records, and `admission` decides on a resume. `added_metrics`
lets an edit through that only adds metrics. `fresh_start` moves a run aside, and `stored_settings`
shows one's settings. `saved_weights` finds a run before `run()` is called, `trained_rows` notes
which rows it saw, and `tracked_runs` its ids in trackers. `older_formats` reads what earlier
releases wrote. `locations` turns a `logdir` into a path; for a URL that lies in a `mirror`, which
follows an `object_store`.
"""
