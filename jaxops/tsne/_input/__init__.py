"""The first stage: turns what users pass into checked values, so that no later stage checks or converts anything.

`checks` has the rules for single values, `schedule` and `options` those for the settings, `table` and `graph` those for
the data. `space` scales a table for the search, with `pca` to narrow it. `source` puts these together.
"""
