"""The examples on SmolLM2, on a tiny model of its kind that the tests make themselves."""

import json
import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import expit, log_softmax, softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxops
from examples.smollm2 import compare, decode, distil, dpo, finetune, folder, generate, grpo, plain, text

WORDS = ["?", "END", "user", "assistant", "é", "yes", "indeed", *"abcdefghi"]
END, DEPTH, HEADS, KEY_HEADS, HEAD = 1, 2, 4, 2, 6
CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD,
    "hidden_size": 16,
    "intermediate_size": 20,
    "vocab_size": len(WORDS),
    "max_position_embeddings": 2048,
    "rope_theta": 50,
    "rms_norm_eps": 1e-2,
    "eos_token_id": END,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def ids(words):
    return [WORDS.index(word) for word in words.split()]


@pytest.fixture(scope="module")
def stored():
    shapes = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 20)}
    shapes |= {"mlp.gate_proj": (20, 16), "mlp.up_proj": (20, 16), "self_attn.o_proj": (16, 24)}
    shapes |= {"self_attn.q_proj": (24, 16), "self_attn.k_proj": (12, 16), "self_attn.v_proj": (12, 16)}
    shapes = {f"layers.{i}.{name}": shape for i in range(DEPTH) for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (len(WORDS), 16), "norm": (16,)}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


@pytest.fixture
def tiny(stored, tmp_path, monkeypatch):
    """The model's folder, `tiny`, in a working directory that also has a text, `notes`."""
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "tiny").mkdir()
    save_file(stored, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG))
    (path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "END"}))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path / "tokenizer.json"))
    (tmp_path / "notes").write_text("a b c é\n\nd e\nf g h\n\ni a\n", "utf-8")
    return path


def run(example, *arguments):
    example.main(["--model", "tiny", *arguments])


def reference(stored, tokens, layers=range(DEPTH), temperature=1):
    """The log-probabilities of what follows each token of one document, in float64 and from the file's arrays."""
    w = {name[6:-7]: x.astype(np.float64) for name, x in stored.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] / 50 ** (np.arange(0, HEAD, 2) / HEAD))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-2) * w[name]

    x = w["embed_tokens"][tokens]
    for layer in (f"layers.{i}" for i in layers):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ w[f"{layer}.self_attn.{name}_proj"].T).reshape(len(x), -1, HEAD) for name in "qkv")
        q, k = ((y[..., : HEAD // 2] + 1j * y[..., HEAD // 2 :]) * turns for y in (q, k))
        k, v = (y.repeat(HEADS // KEY_HEADS, 1) for y in (k, v))
        scores = np.where(np.tri(len(x)), np.einsum("thd,shd->hts", q, k.conj()).real / HEAD**0.5, -np.inf)
        x = x + np.einsum("hts,shd->thd", softmax(scores, -1), v).reshape(len(x), -1) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ w[f"{layer}.mlp.down_proj"].T
    return log_softmax(norm(x, "norm") @ w["embed_tokens"].T / temperature, -1)


def log_probs(stored, tokens):
    return reference(stored, tokens)[range(len(tokens) - 1), tokens[1:]]


def greedy(stored, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference(stored, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_packing_restarts_positions_and_takes_no_label_from_the_next_document():
    rows = text.pack([[5, 6, 1], [7, 8, 9, 10, 1], [11, 1]], 4)
    assert rows.tokens.tolist() == [[5, 6, 7, 8], [9, 10, 11, 0]]
    assert rows.labels.tolist() == [[6, 1, 8, 9], [10, 1, 1, -1]]
    assert rows.positions.tolist() == [[0, 1, 0, 1], [0, 1, 0, 0]]
    assert rows.segment_ids.tolist() == [[0, 0, 1, 1], [1, 1, 2, -1]]
    assert text.pack([[5, 6, 1]], 512).tokens.tolist() == [[5, 6]]


def test_batches_take_each_row_once_in_each_pass():
    data = finetune.batches(text.pack([range(7)], 2), 2)
    starts = np.concatenate([next(data).tokens[:, 0] for _ in range(3)])
    assert sorted(starts[:3]) == sorted(starts[3:]) == [0, 2, 4]


def test_packed_documents_have_the_loss_that_they_have_apart(tiny, stored):
    model = folder.load("tiny")
    rows = text.pack(text.encode(model, text.read(tiny.parent / "notes")), 7)
    pieces = ["a b c é END", "d e f g", "g h END", "i a END"]  # the second document goes on in the second row
    expected = -np.concatenate([log_probs(stored, ids(piece)) for piece in pieces]).mean()
    np.testing.assert_allclose(jax.jit(partial(finetune.loss, model.config))(model.weights, rows), expected, 1e-3)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_paragraphs_are_found_however_the_file_was_saved(tmp_path, newline):
    (path := tmp_path / "notes").write_text("\n\na é\nb\n \t\n\n\nc \n\n", "utf-8-sig", newline=newline)
    assert text.read(path) == ["a é\nb", "c"]
    assert text.read(path, whole=True) == ["a é\nb\n \t\n\n\nc"]


def test_the_chat_template_is_found_in_either_file(tiny):
    assert text.chat(folder.load("tiny"), "a b") == ids("user a b END assistant")
    (tiny / "chat_template.jinja").write_text("yes {{ messages[0].content }}")
    assert text.chat(folder.load("tiny"), "a b") == ids("yes a b")


def test_greedy_decoding_with_the_cache_gives_the_tokens_of_a_model_without_one(tiny, stored):
    config, weights, *_ = folder.load("tiny")
    prompts = [ids("a b c"), ids("yes é i")]
    found = np.stack(list(decode.decode(config, weights, prompts, 12, size=15)), 1)
    assert found.tolist() == [greedy(stored, prompt, 12) for prompt in prompts]
    assert len(np.unique(found)) > 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.usefixtures("repeatable")  # on a GPU, cuBLAS sets aside more than this whole cache
def test_the_cache_is_updated_in_place(tiny, dtype):
    config, weights, *_ = folder.load("tiny")
    cache = decode.Cache(*(jnp.zeros((1, 2**16, KEY_HEADS, HEAD), dtype) for _ in range(2)))
    layer, x = {name: stack[0] for name, stack in weights.layers.items()}, weights.words[None, :1]
    memory = decode.extend.lower(config, layer, cache, x, 9).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * cache.keys.nbytes
    assert memory.temp_size_in_bytes < cache.keys.nbytes


@pytest.mark.slow
def test_generate_prints_the_answer_and_its_check_can_fail(tiny, stored, capsys):
    prompt = ids("user a b END assistant")
    answer = grpo.until_stop((model := folder.load("tiny")).config, greedy(stored, prompt, 6))
    run(generate, "a b", "--tokens", "6", "--check")
    printed, verdict = capsys.readouterr().out.splitlines()
    assert ids(printed) == [token for token in answer if token != END]
    assert verdict == f"All {len(answer)} tokens are the same without the cache."
    with pytest.raises(ValueError, match=f"token {len(answer)} of the answer is another"):
        generate.check(model.config, model.weights, prompt, [*answer[:-1], answer[-1] ^ 1])


@pytest.mark.slow
def test_sampling_follows_the_distribution_at_its_temperature(tiny, stored):
    config, weights, *_ = folder.load("tiny")
    (tokens,) = decode.decode(config, weights, [ids("a")] * 4096, 1, size=2, temperature=2.0)
    expected = np.exp(reference(stored, ids("a"), temperature=2)[0])
    np.testing.assert_allclose(np.bincount(tokens, minlength=len(WORDS)) / 4096, expected, atol=0.025)


@pytest.mark.slow
def test_a_fine_tuned_model_loads_again_and_knows_the_text(tiny, capsys):
    run(finetune, "notes", "--out", "tuned", "--steps", "60", "--rate", "0.01")
    assert "60/60" in capsys.readouterr().err
    generate.main(["--model", "tuned", "--raw", "d"])
    assert capsys.readouterr().out.split() == ["e", "f", "g", "h"]


@pytest.mark.slow
def test_a_loss_that_turns_nan_saves_nothing(tiny, monkeypatch):
    """The first step takes the logarithm's argument below 0."""
    monkeypatch.setattr(finetune, "loss", lambda config, weights, batch: jnp.log(weights.norm[0]))
    with pytest.raises(SystemExit, match=r"step 2 has a loss of nan.*lower --rate"):
        run(finetune, "notes", "--out", "tuned", "--steps", "5", "--rate", "10")
    assert sorted(path.name for path in tiny.parent.iterdir()) == ["notes", "tiny"]


def test_a_saved_model_has_every_file_and_every_weight(tiny, stored):
    folder.save(copy := tiny.with_name("copy"), folder.load("tiny"))
    assert {path.name for path in copy.iterdir()} == {path.name for path in tiny.iterdir()}
    assert json.loads((copy / "config.json").read_bytes()) == CONFIG | {"torch_dtype": "float32"}
    np.testing.assert_equal(load_file(copy / "model.safetensors"), {k: np.float32(x) for k, x in stored.items()})


def test_a_save_that_fails_leaves_nothing(tiny, monkeypatch):
    model = folder.load("tiny")
    with pytest.raises(ValueError, match="NaN or infinity"):
        folder.save(tiny.with_name("copy"), model._replace(weights=model.weights._replace(norm=np.full(16, np.inf))))
    monkeypatch.setattr(folder, "save_file", lambda arrays, path, **_: save_file(arrays, path / "nowhere"))
    with pytest.raises(OSError, match="cannot write"):
        folder.save(tiny.with_name("copy"), model)
    assert sorted(path.name for path in tiny.parent.iterdir()) == ["notes", "tiny"]


def test_a_folder_that_appears_during_training_is_kept_and_so_is_the_model(tiny):
    (taken := tiny.with_name("taken")).mkdir()
    (taken / "config.json").write_text("mine")
    with pytest.raises(OSError, match="The whole model is in") as caught:
        folder.save(taken, folder.load("tiny"))
    assert [path.read_text() for path in taken.iterdir()] == ["mine"]
    assert folder.load(str(caught.value).partition(" is in ")[2]).config.stops == (END,)


@pytest.mark.parametrize(
    ("out", "cause"),
    [("tiny", "exists already"), ("notes", "exists already"), ("no/out", "does not exist"), ("x" * 300, "x" * 300)],
    ids=["folder", "file", "no parent", "long name"],
)
def test_a_bad_destination_is_refused_before_training(tiny, monkeypatch, out, cause):
    monkeypatch.delattr(finetune, "train")
    with pytest.raises(SystemExit, match=cause):
        run(finetune, "notes", "--out", out)


def test_a_full_disk_is_refused_before_training(tiny, monkeypatch):
    monkeypatch.delattr(finetune, "train")
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(tiny)._replace(free=999))
    with pytest.raises(SystemExit, match="are free"):
        run(finetune, "notes", "--out", "tuned")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "notes holds no text"),
        (b" \n\n", "notes holds no text"),
        (b"a", "2 tokens or more"),
        (b"a \xe9", "notes must be text in UTF-8"),
        ("a b".encode("utf-16-le"), "notes must be text in UTF-8"),
    ],
)
def test_a_bad_text_is_named(tiny, content, cause):
    tiny.with_name("notes").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        run(finetune, "notes", "--out", "tuned")


@pytest.mark.parametrize(
    ("example", "arguments", "cause"),
    [
        (finetune, ["missing", "--out", "tuned"], "No such file.*missing"),
        (finetune, ["notes", "--out", "tuned", "--length", "2049"], "at most the model's 2,048"),
        (finetune, ["notes", "--out", "tuned", "--rate", "nan"], "finite and above 0"),
        (generate, ["a b", "--tokens", "4", "--cache", "8"], "5 tokens and 4 new tokens do not fit in a cache of 8"),
        (generate, ["a", "--cache", "0"], "1 or more"),
        (generate, [" "], "must not be empty"),
        (generate, ["\udce9"], "valid text"),
        (generate, ["a", "--model", "."], "lacks config.json"),
        (generate, ["a", "--model", "./no/such/folder"], "is not a folder"),
        (dpo, ["a", "b", "b"], "must differ"),
        (grpo, ["a", "--group", "1"], "2 or more"),
        (grpo, ["a", "--tokens", "2048"], "at most the model's 2,048"),
    ],
)
def test_a_bad_argument_is_named(tiny, capsys, example, arguments, cause):
    with pytest.raises(SystemExit) as caught:
        run(example, *arguments)
    assert re.search(cause, f"{caught.value} {capsys.readouterr().err}")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", CONFIG | {"model_type": "gpt2"}, "only model_type='llama'.*'gpt2'"),
        ("config.json", CONFIG | {"tie_word_embeddings": False}, "only tie_word_embeddings=True"),
        ("config.json", CONFIG | {"rope_scaling": {"factor": 2}}, "only rope_scaling=None"),
        ("config.json", CONFIG | {"rope_parameters": {"rope_type": "yarn"}}, "only rope_type='default'"),
        ("config.json", CONFIG | {"num_hidden_layers": 1}, r"layers\.1\..*should be absent"),
        ("config.json", CONFIG | {"num_key_value_heads": 1}, r"k_proj.*\(12, 16\).*\(6, 16\)"),
        ("config.json", CONFIG | {"vocab_size": 8}, "token 15, but has only 8"),
        ("config.json", CONFIG | {"eos_token_id": None}, "lacks 'eos_token_id'"),
        ("config.json", [1], "config.json is not a JSON object"),
        ("model.safetensors", {}, "cannot load tiny: model.safetensors"),
        ("tokenizer.json", {}, "cannot load tiny: tokenizer.json"),
        ("tokenizer_config.json", {}, "no chat template"),
        ("tokenizer_config.json", {"chat_template": "{% for"}, "cannot apply the model's chat template"),
    ],
)
def test_a_model_that_is_damaged_or_of_another_kind_is_refused(tiny, name, content, cause):
    (tiny / name).write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=cause):
        run(generate, "a")


def test_the_rotary_base_is_found_where_transformers_5_puts_it(tiny):
    moved = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 70}}
    (tiny / "config.json").write_text(json.dumps(CONFIG | moved))
    assert folder.load("tiny").config.rope_base == 70


def losses(printed):
    """With jaxops, with plain JAX, and after the step."""
    return [float(x) for x in re.findall(r"(-?[\d.]+\d)(?: with |\.\n)", printed)[:3]]


@pytest.mark.slow
def test_dpo_starts_from_the_reference_and_comes_to_prefer_the_chosen_answer(tiny, stored, capsys):
    run(dpo, "a", "yes indeed", "b", "--rate", "0.05")
    ours, theirs, after = losses(printed := capsys.readouterr().out)
    before, now = np.array(re.findall(r"from (\S+) to (\S+)\.", printed), float).T
    expected = [log_probs(stored, ids(f"user a END assistant {x} END"))[3:].sum() for x in ("yes indeed", "b")]
    np.testing.assert_allclose(before, expected, atol=1e-2)
    np.testing.assert_allclose([ours, theirs], np.log(2), atol=1e-3)
    np.testing.assert_allclose(after, np.logaddexp(0, -0.1 * np.subtract(*(now - before))), atol=1e-3)
    assert after < ours - 1e-3


@pytest.mark.slow
def test_grpo_lowers_its_loss(tiny, capsys):
    run(grpo, "a", "--tokens", "5", "--rate", "0.01")
    ours, theirs, after = losses(capsys.readouterr().out)
    assert after < ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_grpo_clips_its_ratios_and_rewards_entropy(tiny, stored):
    config, weights, *_ = folder.load("tiny")
    prompt, answers = ids("a b"), [ids("c d END"), ids("END")]
    tokens, labels = text.answered(prompt, answers)
    old, entropies = np.zeros(labels.shape, np.float32), []
    for row, (answer, ratios) in enumerate(zip(answers, [[2, 1.1, 0.5], [0.5]], strict=True)):
        old[row, labels[row] >= 0] = log_probs(stored, prompt + answer)[1:] - np.log(ratios)
        every = reference(stored, prompt + answer)[1:-1]
        entropies.append(-(np.exp(every) * every).sum(-1).mean())
    found = jax.jit(partial(grpo.loss, config, jaxops))(weights, grpo.Group(tokens, labels, old, np.array([1, -1])))
    np.testing.assert_allclose(found, -((1.2 + 1.1 + 0.5) / 3 - 0.8) / 2 - 0.01 * np.mean(entropies), atol=1e-3)


@pytest.mark.slow
def test_distillation_lowers_the_divergence_from_the_teacher(tiny, stored, capsys):
    run(distil, "notes", "--length", "5")
    ours, theirs, after = losses(capsys.readouterr().out)
    teacher, student = (reference(stored, ids("a b c é d"), layers, temperature=2) for layers in ([0, 1], [0]))
    np.testing.assert_allclose([ours, theirs], 4 * (np.exp(teacher) * (teacher - student)).sum(-1).mean(), 1e-3)
    assert after < ours


@pytest.mark.parametrize("fault", [lambda x: 1.0, lambda x: x.sum()], ids=["loss", "gradient"])
def test_a_step_that_disagrees_with_plain_jax_is_an_error(fault):
    with pytest.raises(ValueError, match="disagree"):
        compare.step(lambda ops, x: x.sum() + (ops is plain) * fault(x), np.zeros(2, np.float32), rate=1.0)
