"""Turns text into tokens: documents that are packed into rows, and prompts in the model's chat template."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from examples.smollm2.folder import Model, settings


class Packed(NamedTuple):
    """Arrays of shape (rows, length). Padding has the label -1 and the segment id -1."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray
    segment_ids: np.ndarray


def read(path: Path, *, whole: bool = False) -> list[str]:
    """The documents of a file: its paragraphs, which blank lines separate, or else the `whole` of it."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be text in UTF-8: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} must be text in UTF-8, but it holds a zero byte")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return [part.strip() for part in ([text] if whole else re.split(r"\n\s*\n", text)) if part.strip()]


def encode(model: Model, documents: Sequence[str]) -> list[list[int]]:
    """The tokens of each document, with the one that ends a text."""
    encoded = [encoding.ids for encoding in model.tokenizer.encode_batch(documents)]
    if (count := sum(map(len, encoded))) < 2:
        raise ValueError(f"the text must hold 2 tokens or more, got {count}")
    return [[*tokens, model.config.stops[0]] for tokens in encoded]


def pack(documents: Sequence[Sequence[int]], length: int) -> Packed:
    """Lay documents end to end, in rows of at most `length` tokens.

    Each label is the next token of the same document. Positions start from 0 in each document, and in each row.
    """
    tokens, labels = (np.concatenate([own[part] for own in documents]) for part in (np.s_[:-1], np.s_[1:]))
    ids = np.repeat(np.arange(len(documents)), [len(own) - 1 for own in documents])
    length = min(length, len(tokens))

    def in_rows(x: np.ndarray, padding: int) -> np.ndarray:
        return np.pad(x.astype(np.int32), (0, -len(x) % length), constant_values=padding).reshape(-1, length)

    ids, places = in_rows(ids, -1), np.arange(length, dtype=np.int32)
    starts = np.maximum.accumulate(np.where(ids != np.roll(ids, 1, axis=1), places, 0), axis=1)
    return Packed(in_rows(tokens, 0), in_rows(labels, -1), places - starts, ids)


def chat(model: Model, message: str) -> list[int]:
    """The tokens of a user's message, up to where the assistant's answer begins."""
    given = settings(model.files, "tokenizer_config.json")
    if not (template := model.files.get("chat_template.jinja", b"").decode() or given.get("chat_template")):
        raise ValueError("the model has no chat template, so it can only continue a text, with `generate --raw`")
    specials = {key: x["content"] if isinstance(x, dict) else x for key, x in given.items() if key.endswith("_token")}
    try:
        render = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template).render
        text = render(messages=[{"role": "user", "content": message}], add_generation_prompt=True, **specials)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"cannot apply the model's chat template: {error}") from error
    return model.tokenizer.encode(text, add_special_tokens=False).ids


def answered(prompt: Sequence[int], answers: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and labels, with a row for each answer to the prompt. Only the tokens of an answer are labels."""
    tokens = np.zeros((len(answers), len(prompt) + max(map(len, answers))), np.int32)
    labels = np.full_like(tokens, -1)
    tokens[:, : len(prompt)] = prompt
    for row, answer in enumerate(answers):
        where = row, slice(len(prompt), len(prompt) + len(answer))
        tokens[where] = labels[where] = answer
    return tokens[:, :-1], labels[:, 1:]
