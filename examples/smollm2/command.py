"""What the commands share: the choice of a model, the types of arguments, and errors without a traceback."""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator

from examples.smollm2.model import Config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face (%(default)s)")
    return made


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and above 0, got {text}")
    return float(text)


def words(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"must be valid text, got {text!a}") from None
    return text


def check_length(config: Config, name: str, length: int) -> None:
    if length > config.longest:
        raise ValueError(f"{name} must be at most the model's {config.longest:,} tokens, got {length:,}")


@contextlib.contextmanager
def brief_errors() -> Iterator[None]:
    """A decorator for a `main`."""
    try:
        yield
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
