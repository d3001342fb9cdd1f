"""The Flax classes of transformers 4, with the losses of its example scripts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from flax.training.common_utils import onehot

from benchmarks.revision import ROOT
from benchmarks.zoo.data import Images, Text

_DISTILGPT2 = "distilbert/distilgpt2"


def _made(kind: type, dtype: str, **config) -> tuple[transformers.FlaxPreTrainedModel, dict]:
    model = kind(kind.config_class(**config), dtype=jnp.dtype(dtype), _do_init=False)
    return model, jax.jit(lambda key: model.init_weights(key, model.input_shape))(jax.random.PRNGKey(0))


def _losses(logits, labels):
    return optax.softmax_cross_entropy(logits, onehot(labels, logits.shape[-1]))


def _causal(model: transformers.FlaxPreTrainedModel, params: dict, batch: dict):
    def loss(params, batch):
        logits = model(batch["tokens"], attention_mask=batch["mask"], params=params).logits
        return _losses(logits[..., :-1, :], batch["tokens"][..., 1:]).mean(), None

    return loss, params, batch


def _common(size: Text) -> dict[str, int]:
    """The sizes, under the names that most configurations have for them."""
    sizes = {"vocab_size": size.words, "hidden_size": size.width, "max_position_embeddings": size.tokens}
    return sizes | {"num_hidden_layers": size.layers, "num_attention_heads": size.heads}


def gpt2(size: Text):
    return _causal(*_made(transformers.FlaxGPT2LMHeadModel, size.dtype, **_common(size)), size.batch())


def distilgpt2(size: Text):
    """The published weights, which are downloaded, on the text of this project's licence."""
    model = transformers.FlaxGPT2LMHeadModel.from_pretrained(_DISTILGPT2, dtype=jnp.dtype(size.dtype))
    text = " ".join((ROOT / "LICENSE").read_text("utf-8").split())
    tokens = np.int32(transformers.AutoTokenizer.from_pretrained(_DISTILGPT2)(text)["input_ids"])
    tokens = np.resize(tokens, (size.rows, size.tokens))
    return _causal(model, model.params, {"tokens": tokens, "mask": np.ones_like(tokens)})


def llama(size: Text):
    config = _common(size) | {"intermediate_size": 3 * size.width, "num_key_value_heads": size.heads // 2}
    return _causal(*_made(transformers.FlaxLlamaForCausalLM, size.dtype, **config), size.batch())


def _masked(model: transformers.FlaxPreTrainedModel, params: dict, batch: dict):
    def loss(params, batch):
        logits = model(batch["tokens"], batch["mask"], params=params, dropout_rng=batch["key"], train=True).logits
        return (_losses(logits, batch["labels"]) * batch["chosen"]).sum() / batch["chosen"].sum(), None

    return loss, params, batch


def bert(size: Text):
    config = _common(size) | {"intermediate_size": 4 * size.width}
    return _masked(*_made(transformers.FlaxBertForMaskedLM, size.dtype, **config), size.batch())


def _translator(size: Text) -> dict[str, int]:
    """The sizes of an encoder and a decoder, under BART's names."""
    each = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": 4 * size.width}
    both = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in each.items()}
    return both | {"vocab_size": size.words, "d_model": size.width}


def bart(size: Text):
    config = _translator(size) | {"max_position_embeddings": size.tokens}
    model, params = _made(transformers.FlaxBartForConditionalGeneration, size.dtype, **config)

    def loss(params, batch):
        logits = model(batch["source"], batch["mask"], batch["tokens"], params=params).logits
        return _losses(logits, batch["labels"]).mean(), jnp.equal(logits.argmax(-1), batch["labels"]).mean()

    return loss, params, size.batch()


def vit(size: Images):
    """Two layers of ViT-Small."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": 2}
    kind = transformers.FlaxViTForImageClassification
    model, params = _made(kind, size.dtype, image_size=size.side, num_labels=size.classes, **sizes)

    def loss(params, batch):
        return _losses(model(batch["images"], params=params).logits, batch["labels"]).mean(), None

    return loss, params, size.batch(channels_first=True)


def gpt_neo(size: Text):
    config = _common(size) | {"attention_types": [[["global", "local"], size.layers // 2]]}
    config |= {"num_layers": config.pop("num_hidden_layers"), "num_heads": config.pop("num_attention_heads")}
    return _causal(*_made(transformers.FlaxGPTNeoForCausalLM, size.dtype, **config), size.batch())


def bloom(size: Text):
    """Its Flax class fails unless the number of heads is a power of 2."""
    config = _common(size) | {"num_attention_heads": 2 ** (size.heads.bit_length() - 1)}
    return _causal(*_made(transformers.FlaxBloomForCausalLM, size.dtype, **config), size.batch())


def distilbert(size: Text):
    config = _common(size) | {"hidden_dim": 4 * size.width}
    return _masked(*_made(transformers.FlaxDistilBertForMaskedLM, size.dtype, **config), size.batch())


def whisper(size: Text):
    """The encoder has as many places as the size has tokens, and the decoder has a quarter of that."""
    places = {"max_source_positions": size.tokens, "pad_token_id": 0, "decoder_start_token_id": 1}
    model, params = _made(transformers.FlaxWhisperForConditionalGeneration, size.dtype, **_translator(size), **places)
    batch = {name: size.batch()[name][:, ::4] for name in ("tokens", "labels")}
    batch["sound"] = np.random.default_rng(0).standard_normal((size.rows, 80, 2 * size.tokens), np.float32)

    def loss(params, batch):
        return _losses(model(batch["sound"], batch["tokens"], params=params).logits, batch["labels"]).mean(), None

    return loss, params, batch
