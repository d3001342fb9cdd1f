"""The models of keras-hub and of `keras.applications`, on the JAX backend, with Keras's losses and metrics."""

import keras
import numpy as np
from keras_hub import models

from benchmarks.zoo.data import HEAD, Images, Text


def _trained(model: keras.Model, x: object, y: np.ndarray, weights: np.ndarray | None = None, *, from_logits=True):
    """The loss and the accuracy that `fit` would take, with the variables that are not trained."""

    def loss(params, batch):
        predicted, state = model.stateless_call(params, batch["state"], batch["x"], training=True)
        value = keras.losses.SparseCategoricalCrossentropy(from_logits)(batch["y"], predicted, batch["weights"])
        return value, (keras.metrics.sparse_categorical_accuracy(batch["y"], predicted).mean(), state)

    params, state = ([v.value for v in own] for own in (model.trainable_variables, model.non_trainable_variables))
    return loss, params, {"x": x, "y": y, "weights": weights, "state": state}


def _backbone(kind: type, size: Text, **options) -> keras.Model:
    keras.utils.set_random_seed(0)
    sizes = {"hidden_dim": size.width, "intermediate_dim": 4 * size.width, "num_layers": size.layers}
    return kind(size.words, dtype="mixed_bfloat16" if size.dtype == "bfloat16" else size.dtype, **sizes, **options)


def _causal(task: type, size: Text, **options):
    model, batch = task(_backbone(task.backbone_cls, size, **options)), size.batch()
    x = {"token_ids": batch["tokens"], "padding_mask": batch["mask"]}
    return _trained(model, x, batch["labels"], batch["mask"])


def _grouped(size: Text) -> dict[str, int]:
    return {"num_query_heads": size.heads, "num_key_value_heads": size.heads // 2}


def gpt2(size: Text):
    return _causal(models.GPT2CausalLM, size, num_heads=size.heads, dropout=0, max_sequence_length=size.tokens)


def llama(size: Text):
    return _causal(models.LlamaCausalLM, size, **_grouped(size))


def gemma(size: Text):
    """Its scores and its logits are capped, and every other layer has a window."""
    caps = {"attention_logit_soft_cap": 50.0, "final_logit_soft_cap": 30.0}
    window = {"use_sliding_window_attention": True, "sliding_window_size": size.tokens // 2}
    return _causal(models.GemmaCausalLM, size, head_dim=HEAD, **_grouped(size), **caps, **window)


def _masked(model: keras.Model, size: Text):
    """It predicts every seventh token."""
    batch, places = size.batch(), np.tile(np.arange(0, size.tokens, 7, np.int32), (size.rows, 1))
    x = {"token_ids": batch["tokens"], "padding_mask": batch["mask"], "segment_ids": 0 * batch["mask"]}
    x = {name: given for name, given in x.items() if name in model.input} | {"mask_positions": places}
    return _trained(model, x, batch["labels"][:, ::7], batch["mask"][:, ::7])


def bert(size: Text):
    backbone = _backbone(models.BertBackbone, size, num_heads=size.heads, max_sequence_length=size.tokens)
    return _masked(models.BertMaskedLM(backbone), size)


def _application(kind: type, size: Images):
    keras.utils.set_random_seed(0)
    model, batch = kind(input_shape=(size.side, size.side, 3), weights=None, classes=size.classes), size.batch()
    return _trained(model, batch["images"], batch["labels"], from_logits=False)


def mobilenet_v2(size: Images):
    return _application(keras.applications.MobileNetV2, size)


def cnn(size: Images):
    keras.utils.set_random_seed(0)
    layers, batch = [keras.Input((size.side, size.side, size.channels))], size.batch()
    for filters in (32, 64):
        layers += [keras.layers.Conv2D(filters, 3, activation="relu"), keras.layers.MaxPooling2D()]
    layers += [keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(size.classes, "softmax")]
    return _trained(keras.Sequential(layers), batch["images"], batch["labels"], from_logits=False)


def falcon(size: Text):
    return _causal(models.FalconCausalLM, size, num_attention_heads=size.heads)


def gpt_neox(size: Text):
    return _causal(models.GPTNeoXCausalLM, size, num_heads=size.heads, max_sequence_length=size.tokens)


def qwen3(size: Text):
    return _causal(models.Qwen3CausalLM, size, head_dim=HEAD, **_grouped(size))


def gpt_oss(size: Text):
    """It has sinks, a window in every other layer, and experts."""
    return _causal(models.GptOssCausalLM, size, num_experts=2, top_k=2, sliding_window=128, **_grouped(size))


def deberta(size: Text):
    backbone = _backbone(models.DebertaV3Backbone, size, num_heads=size.heads, max_sequence_length=size.tokens)
    return _masked(models.DebertaV3MaskedLM(backbone), size)


def t5(size: Text):
    backbone, batch = _backbone(models.T5Backbone, size, num_heads=size.heads, dropout=0), size.batch()
    logits = backbone.token_embedding(backbone.output["decoder_sequence_output"], reverse=True)
    x = {"encoder_token_ids": batch["source"], "decoder_token_ids": batch["tokens"]}
    x |= {"encoder_padding_mask": batch["mask"], "decoder_padding_mask": batch["mask"]}
    return _trained(keras.Model(backbone.input, logits), x, batch["labels"], batch["mask"])


def efficientnet(size: Images):
    return _application(keras.applications.EfficientNetB0, size)


def densenet(size: Images):
    keras.utils.set_random_seed(0)
    model, batch = models.DenseNetImageClassifier(models.DenseNetBackbone([2] * 4), size.classes), size.batch()
    return _trained(model, batch["images"], batch["labels"])
