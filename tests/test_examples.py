"""The examples, on tiny models that the tests make themselves."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import distilgpt2


@pytest.fixture
def gpt2(tmp_path):
    """The arguments for a GPT-2 of one layer that knows four words, and a text in them."""
    rng, shapes = (
        np.random.default_rng(0),
        {"wte.weight": (4, 8), "wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 16, 16)},
    )
    layers = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    layers = {f"h.0.{name}": shape for name, shape in layers.items()} | dict.fromkeys(
        ["h.0.ln_1", "h.0.ln_2", "ln_f"], (8,)
    )
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {f"transformer.{name}": rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = {"model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 1, "n_head": 2, "n_positions": 16}))
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "é": 2, "?": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("a b é\r\n" * 4, "utf-8-sig")
    return [str(tmp_path / "text"), "--model", str(tmp_path), "--length", "16"]


@pytest.mark.slow
def test_both_versions_of_gpt2_learn_alike_even_from_a_short_text(gpt2, capsys):
    distilgpt2.main([*gpt2, "--steps", "30", "--rate", "0.03"])
    out = capsys.readouterr().out
    losses = np.array(re.findall(r"loss (\S+) with jaxops, (\S+) with plain", out), float)
    np.testing.assert_allclose(*losses.T, atol=2e-3)
    assert losses[-1, 0] < losses[0, 0] / 3
    assert "1 x 11 tokens" in out
    assert out.count("MB of temporaries") == 2


@pytest.mark.parametrize(
    ("text", "more", "cause"),
    [
        (b"", [], "2 tokens or more"),
        (b"\xe9", [], "saved as UTF-8"),
        (b"a b", ["--length", "17"], "at most the model's 16"),
    ],
)
def test_bad_input_is_named(gpt2, tmp_path, text, more, cause):
    (tmp_path / "text").write_bytes(text)
    with pytest.raises(SystemExit, match=cause):
        distilgpt2.main([*gpt2, *more])
