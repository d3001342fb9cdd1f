"""Small calls of the op table's rows, each with a reference in NumPy or SciPy. The generic tests run over them all."""

from tests.libnd4j.samples import direct, elementwise, images, linalg, losses, recurrent, shapes, windows

SAMPLES = [
    sample
    for family in (elementwise, losses, windows, images, recurrent, linalg, shapes, direct)
    for sample in family.samples()
]
