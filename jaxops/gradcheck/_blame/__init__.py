"""Finds the custom rules and the `stop_gradient`s that make a model's gradient wrong.

`_visits` runs the model and stops at each of them. `_screen` picks the calls of a rule that look worst, and `_confirm`
holds the rule against finite differences there. `_mend` then takes each suspect out of the model, to see which leaves
it spoils. `_suspects` groups the calls by rule, `_search` joins the steps, and `_guard` says when they run.
"""
