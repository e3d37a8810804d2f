"""Trains the bundled classifier: python -m models.digits.train

The data is "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998, UCI
Machine Learning Repository), in the 1,797 images that ship with scikit-learn.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from .. import reference
from ..layout import Array

FOLDER = Path(__file__).parent
DARKEST = 16
SHADES = " .:+#"


def _to_onnx(classifier: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "darkest": DARKEST,
        "hidden_weight": classifier.coefs_[0],
        "hidden_bias": classifier.intercepts_[0],
        "output_weight": classifier.coefs_[1],
        "output_bias": classifier.intercepts_[1],
    }
    node = helper.make_node
    nodes = [
        node("Div", ["image", "darkest"], ["scaled"], "scale"),
        node("Flatten", ["scaled"], ["pixels"], "flatten"),
        node("Gemm", ["pixels", "hidden_weight", "hidden_bias"], ["sums"], "hidden"),
        node("Relu", ["sums"], ["features"], "relu"),
        node("Gemm", ["features", "output_weight", "output_bias"], ["logits"], "output"),
        node("Softmax", ["logits"], ["probabilities"], "softmax"),
        node("ArgMax", ["probabilities"], ["digit"], "choose", axis=1, keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 8, 8])],
        [
            helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
        ],
        [numpy_helper.from_array(np.asarray(v, np.float32), name) for name, v in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _picture(image: Array) -> str:
    levels = (image * (len(SHADES) - 1) / DARKEST).round().astype(int)
    return "".join("".join(2 * SHADES[level] for level in row).rstrip() + "\n" for row in levels)


def main() -> None:
    digits = load_digits()
    images, held_images, labels, held_labels = train_test_split(
        digits.images.astype(np.float32), digits.target, test_size=0.2, random_state=0
    )
    classifier = MLPClassifier((48,), max_iter=1000, random_state=0)
    classifier.fit(images.reshape(len(images), -1) / DARKEST, labels)
    model = _to_onnx(classifier)
    onnx.checker.check_model(model, full_check=True)
    answers = reference.Reference(model).run({"image": held_images})["digit"]
    print(f"{np.sum(answers == held_labels)} of {len(answers)} held-out images are read correctly")
    onnx.save(model, FOLDER / "digits.onnx")
    np.save(FOLDER / "sample.npy", held_images[:1])
    caption = f"A handwritten {held_labels[0]} that the model was not trained on:\n"
    (FOLDER / "sample.txt").write_text(caption + _picture(held_images[0]))


if __name__ == "__main__":
    main()
