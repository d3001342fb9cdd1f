"""Finds where a NaN or an infinity was born.

`subject` traces the value and the gradient, and runs them compiled. If an element is not finite, `follow` walks back
from it through a `program` that is replayed op by op: `elements` says which operand it came from, `loops` gives the
state at each iteration, and `shards` opens a `shard_map`. `describe` and `remedies` turn the trail into a `report`.
`rules` keeps the source lines of custom rules, and `hiding` says when a finite compiled run proves nothing.
"""
