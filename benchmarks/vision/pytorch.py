"""The layers of the two nets in PyTorch. They stand apart, so that the nets load without it."""

import torch
from torch.nn import functional

from benchmarks.vision import graph_net, mobilenet, sparse
from tests.ops.records import conv, graph, loss
from tests.ops.records._windows import channels_first

MOBILENET = [
    mobilenet.Layers(
        conv.peer,
        lambda x, window, strides, padding: channels_first(functional.max_pool2d, x, window, strides, 1),
        lambda x, window, strides: channels_first(functional.avg_pool2d, x, window, strides),
        lambda x, scale, bias: channels_first(functional.batch_norm, x, None, None, scale, bias, training=True),
        functional.relu,
        loss.peer,
    )
]
GRAPH_NET = [
    graph_net.Layers(*passing, torch.sigmoid, torch.relu, loss.peer)
    for passing in [(graph.peer_dot, graph.peer_aggregate), (sparse.edge_dot, sparse.aggregate)]
]
