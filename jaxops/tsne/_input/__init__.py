"""The first stage: turns what users pass into checked values, so that no later stage checks or converts anything.

`checks` has the rules for single values, `schedule` and `options` those for the settings, and `table`, `frames`,
`graph` and `distances` those for the data. `space` scales a table for the search, with `pca` to narrow it and
`resolution` to see what float32 loses. `source` puts these together.
"""
