"""The examples, on tiny models that the tests make themselves."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import distilgpt2, resnet18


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


@pytest.fixture
def resnet(tmp_path):
    """The arguments for a ResNet of two blocks and three classes."""
    rng, shapes = np.random.default_rng(0), {"fc.weight": (3, 4), "fc.bias": (3,)}
    layers = {("conv1", "bn1"): (4, 3, 7, 7), ("layer2.0.downsample.0", "layer2.0.downsample.1"): (4, 4, 1, 1)}
    layers |= {(f"layer{i}.0.conv{j}", f"layer{i}.0.bn{j}"): (4, 4, 3, 3) for i in (1, 2) for j in (1, 2)}
    for (conv, norm), shape in layers.items():
        shapes |= {f"{conv}.weight": shape} | {f"{norm}.{key}": (4,) for key in ("weight", "bias", "running_mean")}
    arrays = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    arrays |= {f"{norm}.running_var": 1 + rng.random(4, np.float32) for _, norm in layers}
    save_file(arrays | {"bn1.num_batches_tracked": np.array(7)}, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.25] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return ["--model", str(tmp_path), "--size", "16", "--steps", "1"]


@pytest.mark.slow
def test_both_versions_of_a_resnet_agree_on_grey_and_transparent_pictures(resnet, tmp_path, capsys):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8))
    for mode in ("L", "RGBA"):
        picture.convert(mode).save(tmp_path / f"{mode}.png")
    resnet18.main([str(tmp_path / "L.png"), str(tmp_path / "RGBA.png"), *resnet])
    out = capsys.readouterr().out
    assert float(re.search(r"at most (\S+)\.", out)[1]) < 1e-2
    assert out.count("MB of temporaries") == 2
    first, second = re.findall(r"png: (class.*)", out)
    assert first == second


@pytest.mark.parametrize(
    ("name", "cause"), [("config.json", "cannot identify image"), ("deep.png", "8 bits"), ("no.png", "No such")]
)
def test_a_bad_picture_is_named(resnet, tmp_path, name, cause):
    Image.fromarray(np.full((4, 4), 999, np.uint16)).save(tmp_path / "deep.png")
    with pytest.raises(SystemExit, match=cause):
        resnet18.main([str(tmp_path / name), *resnet])
