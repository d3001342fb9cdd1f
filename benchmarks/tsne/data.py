"""The data sets of the t-SNE benchmarks, each as (features, labels)."""

import gzip
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def _read(folder, kind, header):
    paths = [Path(folder) / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k")]
    if missing := [path for path in paths if not path.exists()]:
        raise SystemExit(f"{missing[0]} is missing: install Debian's dataset-fashion-mnist, or pass --fashion FOLDER")
    return np.frombuffer(b"".join(gzip.decompress(path.read_bytes())[header:] for path in paths), np.uint8)


def fashion(n, folder=DEBIAN_FOLDER):
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) on 50 principal axes. Past 70,000, copies shifted by pixels."""
    images, labels = _read(folder, "images-idx3", 16).reshape(-1, 28, 28), _read(folder, "labels-idx1", 8)
    pixels = images.reshape(len(images), -1) / np.float32(255)
    mean = pixels.mean(0)
    pixels -= mean
    axes = np.linalg.eigh((pixels.T @ pixels).astype(np.float64))[1][:, :-51:-1].astype(np.float32)
    shifts = sorted(((a, b) for a in range(-3, 4) for b in range(-3, 4)), key=lambda s: s[0] ** 2 + s[1] ** 2)
    copies = [
        (np.roll(images, shift, (1, 2)).reshape(len(images), -1) / np.float32(255) - mean) @ axes
        for shift in shifts[: -(-n // len(images))]
    ]
    return np.concatenate(copies)[:n], np.resize(labels, n)


def digits(n):
    """Alpaydin and Kaynak's handwritten digits, 1,797 x 64."""
    x, labels = datasets.load_digits(return_X_y=True)
    return x[:n].astype(np.float32), labels[:n]


def patches(n):
    """Colour patches of 6 x 6 pixels from scikit-learn's two sample photographs: a continuum of very uneven density."""
    photos = datasets.load_sample_images().images
    parts = [extract_patches_2d(photo, (6, 6), max_patches=-(-n // 2), random_state=0) for photo in photos]
    return np.concatenate(parts).reshape(-1, 108)[:n].astype(np.float32), np.arange(n) // len(parts[0])


def clusters(n):
    """A hierarchy of 60 Gaussian clusters in 30 dimensions, of very different sizes and spreads."""
    rng = np.random.default_rng(0)
    centers = np.repeat(rng.normal(0, 4, (10, 30)), 6, 0) + rng.normal(0, 1.2, (60, 30))
    labels = rng.choice(60, n, p=rng.dirichlet(np.ones(60)))
    widths = rng.uniform(0.5, 1.5, (60, 1)) * rng.uniform(0.2, 1, (60, 30))
    return (centers[labels] + widths[labels] * rng.normal(size=(n, 30))).astype(np.float32), labels // 6


def roll(n):
    """A noisy Swiss roll in 3 dimensions."""
    x, position = datasets.make_swiss_roll(n, noise=0.3, random_state=0)
    return x.astype(np.float32), position.astype(int) % 10


def uniform(n):
    """Uniform in a 10-dimensional cube."""
    return np.random.default_rng(0).random((n, 10), np.float32), np.zeros(n, int)


def noise(n):
    """Gaussian in 256 dimensions, where no index can help."""
    return np.random.default_rng(0).standard_normal((n, 256), np.float32), np.zeros(n, int)


def load(name, n, folder=DEBIAN_FOLDER):
    return fashion(n, folder) if name == "fashion" else GENERATED[name](n)


GENERATED = {make.__name__: make for make in (digits, patches, clusters, roll, uniform, noise)}
