"""Reads and writes a model in the layout of Hugging Face."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from tokenizers import CompiledTokenizer, Tokenizer

from examples.smollm2.model import Config, Weights

_WEIGHTS = "model.safetensors"
_NEEDED = ("config.json", "tokenizer.json")
_OPTIONAL = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "generation_config.json")
_WORDS, _NORM = "model.embed_tokens.weight", "model.norm.weight"
# For each array of a layer: its name in the file, and the sizes that make its shape.
_LAYER = {
    "attention_norm": ("input_layernorm", "width"),
    "query": ("self_attn.q_proj", "queries", "width"),
    "key": ("self_attn.k_proj", "keys", "width"),
    "value": ("self_attn.v_proj", "keys", "width"),
    "merge": ("self_attn.o_proj", "width", "queries"),
    "mlp_norm": ("post_attention_layernorm", "width"),
    "gate": ("mlp.gate_proj", "hidden", "width"),
    "up": ("mlp.up_proj", "hidden", "width"),
    "down": ("mlp.down_proj", "width", "hidden"),
}
# The settings that `model.py` implements. config.json may leave out those that have a default.
_IMPLEMENTED = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True}
_DEFAULTS = {"attention_bias": False, "mlp_bias": False, "attention_dropout": 0, "quantization_config": None}
_DEFAULTS |= {"rope_type": "default", "rope_scaling": None, "rope_interleaved": False, "partial_rotary_factor": 1}


class Model(NamedTuple):
    config: Config
    weights: Weights
    tokenizer: CompiledTokenizer
    files: dict[str, bytes]  # all but the weights


def load(name: str) -> Model:
    """From a folder, or else from Hugging Face by name. The weights become float32."""
    try:
        patterns = [_WEIGHTS, *_NEEDED, *_OPTIONAL]
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and Hugging Face gave no such model: {error}") from error
    try:
        with _blaming(f"cannot load {name}"):
            return _read(folder)
    except KeyError as error:
        raise ValueError(f"cannot load {name}: config.json lacks {error}") from error


@contextlib.contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{culprit}: {error}") from error


def _read(folder: Path) -> Model:
    if missing := [name for name in (*_NEEDED, _WEIGHTS) if not (folder / name).is_file()]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    files = {name: (folder / name).read_bytes() for name in (*_NEEDED, *_OPTIONAL) if (folder / name).is_file()}
    given = _DEFAULTS | {key: value for key, value in settings(files, "config.json").items() if value is not None}
    given |= given.get("rope_parameters", {})  # where transformers 5 puts them
    for key, value in (_IMPLEMENTED | _DEFAULTS).items():
        if given.get(key) != value:
            raise ValueError(f"only {key}={value!r} is implemented, but config.json has {given.get(key)!r}")
    config = Config(
        head_size=given.get("head_dim", given["hidden_size"] // given["num_attention_heads"]),
        rope_base=float(given["rope_theta"]),
        eps=float(given["rms_norm_eps"]),
        longest=int(given["max_position_embeddings"]),
        stops=tuple(map(int, np.ravel(given["eos_token_id"]))),
    )
    with _blaming("tokenizer.json"):
        tokenizer = Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
        tokenizer.padding = tokenizer.truncation = None
        compiled = tokenizer.compile()
    if (last := max(*compiled.get_vocab().values(), *config.stops)) >= given["vocab_size"]:
        raise ValueError(f"it uses token {last}, but has only {given['vocab_size']} words")
    with _blaming(_WEIGHTS):
        return Model(config, _weights(load_file(folder / _WEIGHTS), given, config.head_size), compiled, files)


def settings(files: dict[str, bytes], name: str) -> dict:
    """Those of one of the JSON files, or none if the model lacks it."""
    with _blaming(f"{name} is not a JSON object"):
        return dict(json.loads(files.get(name, b"{}")))


def _stored_name(index: int, name: str) -> str:
    return f"model.layers.{index}.{_LAYER[name][0]}.weight"


def _weights(stored: dict[str, np.ndarray], given: dict, head_size: int) -> Weights:
    depth, width, heads = range(given["num_hidden_layers"]), given["hidden_size"], given["num_attention_heads"]
    sizes = {"width": width, "hidden": given["intermediate_size"], "queries": heads * head_size}
    sizes["keys"] = given.get("num_key_value_heads", heads) * head_size
    expected = {_WORDS: (given["vocab_size"], width), _NORM: (width,)}
    for name, (_, *axes) in _LAYER.items():
        expected |= {_stored_name(index, name): tuple(sizes[axis] for axis in axes) for index in depth}
    # Some files repeat the tied embedding as the head.
    if "lm_head.weight" in stored and not np.array_equal(stored.pop("lm_head.weight"), stored.get(_WORDS)):
        raise ValueError("its head is not its embedding, though config.json says that they are tied")
    found = {name: x.shape for name, x in stored.items()}
    for name in expected | found:
        if (shape := found.get(name, "absent")) != (implied := expected.get(name, "absent")):
            raise ValueError(f"{name} is {shape}, but by config.json it should be {implied}")
    layers = {name: np.stack([stored[_stored_name(index, name)] for index in depth]) for name in _LAYER}
    weights = jax.tree.map(lambda x: x.astype(np.float32), Weights(stored[_WORDS], layers, stored[_NORM]))
    _check_finite(weights)
    return jax.tree.map(jnp.asarray, weights)


def _check_finite(weights: Weights) -> None:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(weights)):
        raise ValueError("the weights hold NaN or infinity")


def check_destination(path: Path, model: Model) -> None:
    """Raise what `save` would, so that no training is spent on weights that cannot be kept."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists already; name a new folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot make {path}: the folder {path.parent} does not exist")
    path.mkdir()
    path.rmdir()
    size = sum(x.nbytes for x in jax.tree.leaves(model.weights)) + sum(map(len, model.files.values()))
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(f"{path} needs {size / 1e6:,.0f} MB, but only {free / 1e6:,.0f} MB are free")


def save(path: Path, model: Model) -> None:
    """Make a new folder, which gets its name only once it is whole. It keeps float32, so no small update is lost."""
    weights = jax.device_get(model.weights)
    _check_finite(weights)
    stored = {_WORDS: weights.words, _NORM: weights.norm}
    stored |= {_stored_name(i, name): x for name, stack in weights.layers.items() for i, x in enumerate(stack)}
    config = settings(model.files, "config.json")
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    partial = path.with_name(f"unfinished-{secrets.token_hex(4)}")
    partial.mkdir()
    try:
        for name, content in (model.files | {"config.json": json.dumps(config, indent=2).encode()}).items():
            (partial / name).write_bytes(content)
        save_file(stored, partial / _WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(partial / "config.json", partial / _WEIGHTS)
        for name in (*model.files, _WEIGHTS):
            with (partial / name).open("r+b") as file:
                os.fsync(file)
    except BaseException as error:
        shutil.rmtree(partial)
        if isinstance(error, SafetensorError):
            raise OSError(f"cannot write {path}: {error}") from error
        raise
    try:
        partial.rename(path)
    except OSError as error:
        raise OSError(f"cannot make {path}: {error.strerror}. The whole model is in {partial}") from error
