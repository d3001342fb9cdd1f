"""The one list of the zoo's models."""

from benchmarks.zoo.data import Graph, Images, Text
from benchmarks.zoo.model import Model

_HALF = Text(dtype="bfloat16")
_GPT2 = Text(rows=1, width=768, words=50_257)
_CHARACTERS = Text(rows=32, tokens=64, words=96)
_DIGITS = Images(rows=256, side=28, channels=1, classes=10)

MODELS = (
    Model("Linen transformer", "linen.decoder", 3),
    Model("Linen transformer, checkpointed", "linen.decoder", 3, flags=("remat",)),
    Model("Linen transformer, scanned", "linen.decoder", 2, flags=("scan",)),
    Model("Linen transformer, scanned and checkpointed", "linen.decoder", 2, flags=("scan", "remat")),
    Model("Linen transformer, bfloat16", "linen.decoder", 3, _HALF),
    Model("Linen transformer, dropout", "linen.decoder", 3, flags=("dropout",)),
    Model("Linen transformer, padded", "linen.decoder", 3, flags=("padded",)),
    Model("Linen encoder-decoder", "linen.translator", 7, Text(rows=1)),
    Model("NNX transformer", "nnx.decoder", 3),
    Model("NNX transformer, bfloat16, z-loss", "nnx.decoder", 3, _HALF, ("z_loss",)),
    Model("Equinox transformer", "equinox.decoder", 3),
    Model("Equinox transformer, dropout", "equinox.decoder", 3, flags=("dropout",)),
    Model("Haiku transformer, padded", "haiku.decoder", 3),
    Model("keras-hub GPT-2", "keras.gpt2", 3),
    Model("keras-hub Llama", "keras.llama", 3),
    Model("keras-hub Llama, bfloat16", "keras.llama", 3, _HALF),
    Model("keras-hub Gemma 2", "keras.gemma", 3),
    Model("keras-hub BERT, dropout", "keras.bert", 3),
    Model("keras-hub Falcon", "keras.falcon", 3),
    Model("keras-hub GPT-NeoX", "keras.gpt_neox", 3),
    Model("keras-hub Qwen3", "keras.qwen3", 3),
    Model("keras-hub gpt-oss", "keras.gpt_oss", 3),
    Model("keras-hub DeBERTa, dropout", "keras.deberta", 3, Text(rows=1)),
    Model("keras-hub T5", "keras.t5", 7, Text(rows=1)),
    Model("transformers Llama", "transformers.llama", 3),
    Model("transformers Llama, bfloat16", "transformers.llama", 3, _HALF),
    Model("transformers BERT, dropout", "transformers.bert", 3),
    Model("transformers BART", "transformers.bart", 7, Text(rows=1)),
    Model("transformers GPT-Neo", "transformers.gpt_neo", 3),
    Model("transformers BLOOM", "transformers.bloom", 3),
    Model("transformers DistilBERT, dropout", "transformers.distilbert", 3),
    Model("transformers Whisper", "transformers.whisper", 7),
    Model("plain JAX, grouped heads, packed", "plain.grouped", 2),
    Model("transformers GPT-2, real width", "transformers.gpt2", 3, _GPT2),
    Model("transformers DistilGPT2, real weights", "transformers.distilgpt2", 7, _GPT2._replace(layers=6)),
    Model("Haiku MobileNetV1", "haiku.mobilenet", 13, Images()),
    Model("Keras MobileNetV2", "keras.mobilenet_v2", 17, Images()),
    Model("Equinox MobileNet, channels first", "equinox.mobilenet", 13, Images()),
    Model("Keras EfficientNetB0", "keras.efficientnet", 16, Images()),
    Model("keras-hub DenseNet", "keras.densenet", 4, Images()),
    Model("Haiku ResNet-18", "haiku.resnet", 1, Images()),
    Model("Linen CNN, average pools", "linen.cnn", 2, _DIGITS),
    Model("Keras CNN, max pools", "keras.cnn", 2, _DIGITS),
    Model("Equinox CNN, max pools, channels first", "equinox.cnn", 2, _DIGITS),
    Model("jraph GCN", "jraph.gcn", 3, Graph()),
    Model("jraph GAT", "jraph.gat", 2, Graph()),
    Model("plain JAX, GraphSAGE", "plain.sage", 3, Graph()),
    # These have little or nothing to gain, and must not lose.
    Model("jraph GraphNetwork", "jraph.graph_network", 0, Graph(10_000, 100_000)),
    Model("Linen transformer, 64 characters", "linen.decoder", 3, _CHARACTERS),
    Model("transformers ViT, 197 patches", "transformers.vit", 2, Images(side=224)),
)

_DEEP = Text(rows=1, tokens=4096, layers=24)
# These are only compiled.
DEEP = (
    Model("24 layers, 4,096 tokens, masked by -inf", "plain.decoder", 25, _DEEP),
    Model("24 layers, 4,096 tokens, masked by adding -1e9", "plain.decoder", 25, _DEEP, ("added",)),
)
BY_TITLE = {model.title: model for model in (*MODELS, *DEEP)}


def _dtypes(model: Model) -> tuple[str, ...]:
    is_transformer = isinstance(model.size, Text) or model.builder.startswith("transformers.")
    return ("bfloat16", "float32") if is_transformer else ("float32",)


# XLA cannot compile the ViT without a card, with `optimize` or without.
_PLANNED = [model for model in MODELS if model.builder != "transformers.vit"]
# A model that differs from another only in its dtype counts once.
FOR_GPU = tuple(dict.fromkeys(model.for_gpu(dtype) for model in _PLANNED for dtype in _dtypes(model)))
