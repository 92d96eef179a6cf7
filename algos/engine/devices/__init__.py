"""Putting the pure step to work on devices.

`placement` says how arrays are sharded or replicated. `initialization` makes the first weights,
and `state_holder` keeps the `TrainState` between steps, so that its buffers can be donated. `feeds`
declares how batches get to the devices, which `array_feeds` and `stream_feeds` implement and
`feed_cache` chooses between; `whole_feeds` passes on ready-made batches, `joined_feeds` draws from
several splits or none, and `length_buckets` cuts batches of sequences short.
`step_programs` compiles the step over a window of batches.
"""
