"""Run a pretrained ResNet-18 on some images, with jaxops and in plain JAX, and compare the two.

    python examples/resnet18.py IMAGE [IMAGE ...] [--steps N] [--size N] [--model NAME]

It needs the `examples` extra, and downloads the model (timm on Hugging Face, Apache-2.0, 47 MB) on its first run. The
two versions differ only in the four functions of `Layers`.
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
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from jax import Array, lax
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxops

Weights = dict[str, Array]
# Of each array's largest element. It allows for TF32 products, and for a ReLU that rounding turns on in one version.
TOLERANCE = 5e-2
HALF = ((1, 1), (1, 1))


class Layers(NamedTuple):
    conv: Callable[..., Array]
    norm: Callable[..., Array]
    pool: Callable[[Array], Array]
    losses: Callable[[Array, Array], Array]


VERSIONS = {
    "jaxops": Layers(
        jaxops.conv,
        lambda x, scale, bias, mean, variance: jaxops.batch_norm(x, scale, bias, mean=mean, variance=variance)[0],
        lambda x: jaxops.max_pool(x, (3, 3), (2, 2), HALF),
        jaxops.cross_entropy,
    ),
    "plain JAX": Layers(
        partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")),
        lambda x, scale, bias, mean, variance: (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias,
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), *HALF, (0, 0))),
        optax.softmax_cross_entropy_with_integer_labels,
    ),
}


def classify(layers: Layers, weights: Weights, images: Array) -> Array:
    """The logits of a residual net of basic blocks (He et al., 2016), with its stored statistics."""

    def layer(conv: str, norm: str, x: Array, stride: int = 1) -> Array:
        kernel = weights[f"{conv}.weight"]
        x = layers.conv(x, kernel, (stride, stride), [(len(kernel) // 2,) * 2] * 2)
        return layers.norm(x, *(weights[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")))

    x = layers.pool(jax.nn.relu(layer("conv1", "bn1", images, 2)))
    for block in sorted(name.removesuffix(".conv2.weight") for name in weights if name.endswith(".conv2.weight")):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        inner = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", x, stride))
        skip = x if stride == 1 else layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = jax.nn.relu(skip + layer(f"{block}.conv2", f"{block}.bn2", inner))
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def loss(layers: Layers, weights: Weights, stored: Weights, images: Array, labels: Array) -> tuple[Array, Array]:
    logits = classify(layers, weights | stored, images)
    return layers.losses(logits, labels).mean(), logits


def load(model: str) -> tuple[dict, Weights, Weights]:
    """How to prepare an image, the weights and the statistics: from a folder, or from Hugging Face by name."""

    def path(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    config = json.loads(Path(path("config.json")).read_bytes())
    if config.get("architecture") not in ("resnet18", "resnet34"):
        raise ValueError(f"{model} must be timm's resnet18 or resnet34, got {config.get('architecture')}")
    # PyTorch's kernels have the shape (outputs, inputs, height, width).
    arrays = {k: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for k, x in load_file(path("model.safetensors")).items()}
    weights = {name: x for name, x in arrays.items() if name.endswith(("weight", "bias"))}
    stored = {name: x for name, x in arrays.items() if ".running_" in name}
    return config["pretrained_cfg"], *jax.device_put((weights, stored))


def prepared(path: Path, size: int, config: dict) -> np.ndarray:
    """The upright middle square of an image, scaled as the model was trained."""
    with Image.open(path) as image:
        if image.mode.startswith(("I", "F")):  # converting would clip it to white
            raise ValueError(f"{path} must have 8 bits for each channel, got mode {image.mode}")
        upright = ImageOps.exif_transpose(image).convert("RGB")
    square = ImageOps.fit(upright, (size, size), Image.Resampling.BICUBIC, bleed=(1 - config["crop_pct"]) / 2)
    return np.float32((np.asarray(square) / 255 - config["mean"]) / config["std"])


def compare(weights: Weights, stored: Weights, images: np.ndarray, steps: int) -> np.ndarray:
    """Check and time the loss and its gradients, for made-up labels. Return the logits."""
    arrays = weights, stored, jax.device_put(images), np.arange(len(images)) % len(weights["fc.bias"])
    programs = {
        name: jax.jit(jax.value_and_grad(partial(loss, layers), has_aux=True)).lower(*arrays).compile()
        for name, layers in VERSIONS.items()
    }
    ours, plain = (jax.tree.leaves(program(*arrays)) for program in programs.values())
    gaps = np.array([abs(a - b).max() / abs(b).max(initial=1e-30) for a, b in zip(ours, plain, strict=True)])
    print(
        f"The logits differ by {gaps[1]:.0e} of their largest value, and each gradient by at most {gaps[2:].max():.0e}."
    )
    if not gaps.max() <= TOLERANCE:
        raise ValueError("the two versions disagree")

    seconds = {name: [] for name in programs}
    for _ in range(steps):  # they take turns, so that both meet the same machine
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*arrays))
            seconds[name].append(time.perf_counter() - start)
    for name, program in programs.items():
        median, memory = statistics.median(seconds[name]), program.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{name}: {1e3 * median:,.0f} ms for the loss and gradients, {memory:,.0f} MB of temporaries")
    return np.asarray(ours[1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+", help="pictures, which form one batch")
    parser.add_argument("--steps", type=int, default=15, help="how often each version is timed")
    parser.add_argument("--size", type=int, default=224, help="the side to which each picture is scaled")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a ResNet on Hugging Face, or a folder")
    args = parser.parse_args(argv)
    if min(args.steps, args.size) < 1:
        parser.error("--steps and --size must be above 0")
    try:
        config, weights, stored = load(args.model)
        images = np.stack([prepared(path, args.size, config) for path in args.images])
        print(f"{args.model} on {len(images)} x {args.size} x {args.size} pixels, on {jax.default_backend()}")
        chances = jaxops.softmax(compare(weights, stored, images, args.steps))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    for path, row in zip(args.images, chances, strict=True):
        print(f"{path}: class {row.argmax()}, with probability {row.max():.2f}")


if __name__ == "__main__":
    main()
