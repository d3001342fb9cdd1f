"""A module for each library, which is imported only when one of its models is built.

A function takes a size of `benchmarks.zoo.data`, and gives `loss, params, batch`. `loss(params, batch)` gives the loss
and whatever else a step returns, such as an accuracy or new statistics.
"""

import os

# Keras and transformers read these when they are imported.
os.environ.update(KERAS_BACKEND="jax", USE_FLAX="1", USE_TORCH="0", USE_TF="0", TRANSFORMERS_VERBOSITY="error")
