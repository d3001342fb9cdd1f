"""What the ops and the steps may plan, where that is not `Budget()`, and what their plans assume. All go by title."""

from benchmarks.plans.case import Budget
from benchmarks.plans.plan import Assumptions

_SHORT = "at these rows' 512 tokens, cleaning cuDNN's inputs and restoring its results takes longer than its kernels"
_NARROW = "at these rows' width of 64, all the time goes on float32 logits, made twice"
_FLOAT32_SUMS = "repeated rows are added in float32, where plain JAX adds them in bfloat16"
_FLOAT32_EXCHANGE = "the devices exchange sums in float32, which have twice the bytes"
_SPARE_ROWS = "crowded indices get spare rows, which cost a sum about seven launches and a copy"
_SAMPLED = "each sum samples its indices, and stores its terms for the branch that follows"
_DIFFERENCES = "distances are summed from differences in float32, where products in TF32 lose close points"
_IN_PASSES = "distances are summed from differences in several passes, which a card runs faster than one reduction"
_UNDERFLOW = "a second scatter finds the products that lost digits among the subnormal floats"
_CHECKED_FACTORS = "it checks the range of the factors and branches, and a plan counts only the bytes of a solver"


def _by_devices(one: Budget | None = None, eight: Budget | None = None) -> dict[int, Budget]:
    return {1: one or Budget(), 8: eight or Budget()}


BUDGETS: dict[str, Budget | dict[int, Budget]] = {
    "step of SmolLM2, checkpointed": Budget(depth=1),
    **dict.fromkeys(["linear_cross_entropy", "linear_log_probs"], Budget(2.5, _NARROW)),
    "linear_divergence": Budget(3.2, "at this row's widths, all the time goes on float32 logits, made three times"),
    **dict.fromkeys(["dot_product_attention", "flax_attention"], Budget(2.3, _SHORT)),
    "gather, 32,768 rows of 131,072 x 4,096": _by_devices(eight=Budget(2.2, _FLOAT32_EXCHANGE)),
    "gather": _by_devices(Budget(1.45, _FLOAT32_SUMS), Budget(1.75, _FLOAT32_EXCHANGE)),
    "embedding_bag": _by_devices(Budget(2.3, _FLOAT32_SUMS), Budget(2.4, _FLOAT32_EXCHANGE)),
    **dict.fromkeys(["gather_nd", "segment_sum"], _by_devices(Budget(1.2, _SPARE_ROWS))),
    **dict.fromkeys(["segment_variance", "segment_stdev"], _by_devices(eight=Budget(1.5, _SAMPLED))),
    "segment_logsumexp": _by_devices(eight=Budget(1.4, _SAMPLED)),
    "segment_softmax": _by_devices(Budget(1.2, _SPARE_ROWS), Budget(1.4, _SAMPLED)),
    **dict.fromkeys(["scatter_mul", "scatter_div", "segment_prod"], Budget(2.3, _UNDERFLOW)),
    **dict.fromkeys(
        ["aggregate, sum", "aggregate, mean", "edge_dot"],
        _by_devices(Budget(1.8, _SPARE_ROWS), Budget(1.35, "each sum samples its indices, and then branches")),
    ),
    "step of a graph net": Budget(1.2, "each sum looks for crowded indices"),
    "step of graph attention": _by_devices(Budget(1.25, _SPARE_ROWS), Budget(1.4, _SAMPLED)),
    "pairwise_distances, euclidean": _by_devices(Budget(2.7, _IN_PASSES), Budget(1.35, _DIFFERENCES)),
    "pairwise_distances, sqeuclidean": _by_devices(Budget(2.25, _IN_PASSES), Budget(1.2, _DIFFERENCES)),
    "pairwise_distances, cosine": _by_devices(Budget(5.6, _IN_PASSES), Budget(3.6, _DIFFERENCES)),
    "pnorm_pool": Budget(1.25, "the gradient reads norms in float32, and scales by them so that no power overflows"),
    "reduce_norm": Budget(1.35, "a pass finds the largest element first, so that no power overflows"),
    "reduce_stdev": Budget(1.4, "the mean and the squares take a pass each, and XLA fuses only those of plain JAX"),
    "group_norm": Budget(1.2, "the mean and the squares take a pass each, where the one pass of plain JAX cancels"),
    "cosine_similarity": Budget(1.2, "its three sums, at three scales each, do not fit one kernel"),
    "slogdet": _by_devices(Budget(1.25, _CHECKED_FACTORS), Budget(1.5, _CHECKED_FACTORS)),
}

# These branch, or loop, only for an overflow, an outlier or crowded indices.
_ORDINARY_INDEXED = [
    *(f"scatter_{name}" for name in ("add", "sub", "mul", "div", "nd", "nd_add", "nd_sub")),
    *(f"segment_{name}" for name in ("sum", "mean", "sqrt_n", "variance", "stdev", "prod", "logsumexp", "softmax")),
    *(f"aggregate, {name}" for name in ("sum", "mean", "max")),
    *("gather_nd", "take_along_axis", "edge_dot", "barnes_edge_forces"),
    *(f"pairwise_distances, {name}" for name in ("euclidean", "sqeuclidean", "cosine")),
    *("step of a graph net", "step of graph attention"),
]

ASSUMED: dict[str, Assumptions] = {
    **dict.fromkeys(_ORDINARY_INDEXED, Assumptions(trips=0, branch=min)),
    # These run again, step by step, only if a result is not finite.
    **dict.fromkeys(["linear_attention", "delta_rule", "selective_scan"], Assumptions(trips=0)),
    # These branch only for a matrix that is singular, or near an end of the range of floats.
    **dict.fromkeys(["det", "slogdet"], Assumptions(branch=min)),
}
