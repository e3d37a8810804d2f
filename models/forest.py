"""A scikit-learn random forest, trained on the spot."""

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

from .published import Published
from .request import Request

HELD_OUT = 200


def random_forest(_: Request) -> Published:
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels.astype(np.float32)
    forest = RandomForestClassifier(random_state=0).fit(pixels[HELD_OUT:], labels[HELD_OUT:])
    # Without ZipMap the probabilities stay a tensor, which a file can hold.
    model = to_onnx(forest, pixels[:1], options={"zipmap": False})
    return model, [{"X": pixels[:1]}, {"X": pixels[:HELD_OUT]}]
