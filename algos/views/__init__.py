"""Views: random changes to a batch, made on the device, that leave what each row shows.

A view is a function `(key, batch)` that returns the changed batch, or only its "features".
`images` and `series` hold the built-in ones. `drawing` calls any view and checks its result,
`defaults` tells the kind of data and the views that suit it, and `pictures` shows them.
"""
