"""Fine-tune DistilGPT2 on a text file, with jaxops and in plain JAX, and compare the two.

    python examples/distilgpt2.py TEXT [--steps N] [--batch N] [--length N] [--rate R] [--model NAME]

It needs the `examples` extra, and downloads the model (Hugging Face, Apache-2.0, 350 MB) on its first run. The two
versions differ only in the four functions of `Layers`.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxops

Weights = dict[str, Array]
# Of each gradient's largest element. It allows for the TF32 products of a GPU.
TOLERANCE = 1e-2


class Layers(NamedTuple):
    norm: Callable[..., Array]
    attend: Callable[..., Array]
    gelu: Callable[..., Array]
    mean_loss: Callable[..., Array]


VERSIONS = {
    "jaxops": Layers(
        jaxops.layer_norm,
        jaxops.dot_product_attention,
        jaxops.gelu,
        partial(jaxops.linear_cross_entropy, transposed=True, reduce="mean"),
    ),
    "plain JAX": Layers(
        lambda x, scale, bias, eps: jax.nn.standardize(x, epsilon=eps) * scale + bias,
        jax.nn.dot_product_attention,
        jax.nn.gelu,
        lambda x, words, labels: optax.softmax_cross_entropy_with_integer_labels(x @ words.T, labels).mean(),
    ),
}


def loss(layers: Layers, config: dict, weights: Weights, windows: Array) -> Array:
    """GPT-2's mean loss in predicting each token of `windows` from those before it (Radford et al., 2019)."""
    tokens, labels = windows[:, :-1], windows[:, 1:]

    def dense(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        return layers.norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], eps=config["layer_norm_epsilon"])

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(config["n_layer"])):
        parts = jnp.split(dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 3, -1)
        mixed = layers.attend(*(part.reshape(*tokens.shape, config["n_head"], -1) for part in parts), is_causal=True)
        x += dense(f"{block}.attn.c_proj", mixed.reshape(x.shape))
        x += dense(f"{block}.mlp.c_proj", layers.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return layers.mean_loss(norm("ln_f", x), weights["wte.weight"], labels)


def load(model: str) -> tuple[dict, Weights, Tokenizer]:
    """From a folder, or from Hugging Face by name."""

    def path(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    config = json.loads(Path(path("config.json")).read_bytes())
    if (kind := (config.get("model_type"), config.get("activation_function"))) != ("gpt2", "gelu_new"):
        raise ValueError(f"{model} must be a GPT-2 with gelu_new, got {kind}")
    stored = load_file(path("model.safetensors"))
    # The files also hold each layer's causal mask, under the name of a bias.
    weights = {name.removeprefix("transformer."): x for name, x in stored.items() if not name.endswith(".attn.bias")}
    return config, jax.device_put(weights), Tokenizer.from_file(path("tokenizer.json"))


def batches(tokens: Sequence[int], steps: int, batch: int, length: int) -> np.ndarray:
    """Windows at random places, each with one more token for the last label."""
    if len(tokens) < 2:
        raise ValueError(f"the text must hold 2 tokens or more, got {len(tokens)}")
    windows = np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int32), min(length + 1, len(tokens)))
    return windows[np.random.default_rng(0).integers(0, len(windows), (steps, batch))]


def compare(config: dict, weights: Weights, data: np.ndarray, rate: float) -> None:
    """Train a copy of the weights with each version. They take turns, so that both meet the same machine."""
    optimiser, programs = optax.adam(rate), {}
    for name, layers in VERSIONS.items():
        programs[name] = jax.jit(jax.value_and_grad(partial(loss, layers, config))).lower(weights, data[0]).compile()

    ours, plain = (jax.tree.leaves(program(weights, data[0])) for program in programs.values())
    gaps = np.array([abs(a - b).max() / abs(b).max() for a, b in zip(ours, plain, strict=True)])
    print(
        f"The losses differ by {gaps[0]:.0e}, and each gradient by at most {gaps[1:].max():.0e} of its largest value."
    )
    if not gaps.max() <= TOLERANCE:
        raise ValueError("the two versions disagree")
    del ours, plain

    @jax.jit
    def update(weights: Weights, state: optax.OptState, gradients: Weights) -> tuple[Weights, optax.OptState]:
        changes, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, changes), state

    runs, seconds = dict.fromkeys(VERSIONS, (weights, optimiser.init(weights))), {name: [] for name in VERSIONS}
    for step, windows in enumerate(data, 1):
        losses = []
        for name, program in programs.items():
            start = time.perf_counter()
            value, gradients = jax.block_until_ready(program(runs[name][0], windows))
            seconds[name].append(time.perf_counter() - start)
            runs[name] = jax.block_until_ready(update(*runs[name], gradients))
            losses.append(f"{value:.4f} with {name}")
        print(f"step {step}: loss {', '.join(losses)}", flush=True)
    for name, program in programs.items():
        median, memory = statistics.median(seconds[name]), program.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name}: {median:.2f} s for the loss and gradients, {memory:,.0f} MB of temporaries")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=1, help="windows in a step")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window, if the text has as many")
    parser.add_argument("--rate", type=float, default=5e-5, help="Adam's learning rate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face, or a folder")
    args = parser.parse_args(argv)
    if not all(0 < value < np.inf for value in (args.steps, args.batch, args.length, args.rate)):
        parser.error("--steps, --batch, --length and --rate must be above 0")
    try:
        text = args.text.read_text("utf-8-sig")
        config, weights, tokenizer = load(args.model)
        if args.length > config["n_positions"]:
            raise ValueError(f"--length must be at most the model's {config['n_positions']}, got {args.length}")
        data = batches(tokenizer.compile().encode(text).ids, args.steps, args.batch, args.length)
        print(f"{args.model} on {args.batch} x {data.shape[2] - 1:,} tokens a step, on {jax.default_backend()}")
        compare(config, weights, data, args.rate)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {args.text} must be saved as UTF-8: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
