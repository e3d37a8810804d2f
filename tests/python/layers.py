"""Comparing layers with ONNX Runtime on random floats, over several sizes in one executor."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from sweep import assert_sweep, text_model

# Sums of terms near 1 cancel, so an error is judged against that size, as assert_close does.
FLOAT_LIMITS = ("--rtol", "1e-4", "--atol", "1e-5")


def normal(*shape, seed=0, scale=1.0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.asarray(values * scale, np.float32)


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def filled(arrays, seed=0):
    """Replaces each shape, given as a tuple, by random floats of that shape."""
    return {
        name: normal(*value, seed=seed + index) if isinstance(value, tuple) else np.asarray(value)
        for index, (name, value) in enumerate(arrays.items())
    }


def images(*shapes):
    return [{"x": shape} for shape in shapes]


def layer_model(text, feed, opset=21, **constants):
    return text_model(text, filled(feed), opset, **filled(constants, seed=100))


def check(gx, backend, text, feeds, opset=21, expected=None, fallback=False, **constants):
    """`expected` maps a feed to the outputs, or is "reference" for ONNX's own evaluator."""
    model = layer_model(text, feeds[0], opset, **constants)
    if expected == "reference":

        def expected(**feed):
            return ReferenceEvaluator(model).run(None, feed)

    feeds = [filled(feed) for feed in feeds]
    assert_sweep(gx, backend, model, feeds, expected, fallback, FLOAT_LIMITS)


def cuda_forms(gx, text, feed, target="sm_90", opset=21, **constants):
    """The form of each launch, such as "gemv". It needs NVRTC, but no GPU."""
    model = layer_model(text, feed, opset, **constants)
    plan = gx.json("plan", *gx.stage(model, filled(feed)), "-b", "cuda", "--target", target)
    return [launch["config"].split()[0] for launch in plan["steps"]]


def message(gx, backend, text, feed, status, opset=21, **constants):
    """What gx says when it refuses the model (status 2) or fails to run it (status 1)."""
    model = layer_model(text, feed, opset, **constants)
    return gx.run("exec", *gx.stage(model, filled(feed)), "-b", backend, status=status).stderr
