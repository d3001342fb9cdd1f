"""Finds attention, heads, pools, depthwise convolutions and message passing in a trace, and puts ops in their place.

`_graph` turns a jaxpr into nodes, and `_views` looks at them through labelled axes. A finder walks back from a
pattern's last step and gives a `Match`. `_plan` collects them, `_budget` keeps those that pay, and `_run` replays the
graph with them. The matches call only public ops.
"""
