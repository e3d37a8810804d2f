"""Batch inference with Ray Data, with one session for each worker.

Usage: python examples/ray_batch.py MODEL INPUTS.npz OUTPUTS.npz [--workers 4] [--gpus 1]

INPUTS.npz has an array for each input of the model, with one row for each sample. It needs
`pip install "ray[data]"`, and graphexec on every node. Ray joins the cluster at RAY_ADDRESS, or
starts one on this machine. It also restarts a worker that dies, and gives its batches out again.
"""

import argparse
import math
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import graphexec

Columns = dict[str, NDArray[Any]]
ROW = "__row__"


class Predictor:
    """Each worker unpickles the session once, and it takes the device that Ray has left it."""

    def __init__(self, shared_session: Any) -> None:
        self.session: graphexec.InferenceSession = ray.get(shared_session)
        self.names = [port.name for port in self.session.get_outputs()]

    def __call__(self, batch: Columns) -> Columns:
        feed = {name: column for name, column in batch.items() if name != ROW}
        return {ROW: batch[ROW], **dict(zip(self.names, self.session.run(None, feed), strict=True))}


def dataset_of(inputs: Columns, batch_size: int) -> Any:
    """A real job would use ray.data.read_parquet or the like, and write its results likewise."""
    count = len(next(iter(inputs.values())))
    rows = [{ROW: row, **{name: inputs[name][row] for name in inputs}} for row in range(count)]
    return ray.data.from_items(rows, override_num_blocks=math.ceil(count / batch_size))


def main() -> None:
    parser = argparse.ArgumentParser(description="Batch inference with Ray Data.")
    parser.add_argument("model")
    parser.add_argument("inputs")
    parser.add_argument("outputs")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each worker")
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()

    # With no providers named, each worker chooses the best that it has.
    settings = graphexec.SessionOptions(intra_op_num_threads=options.cpus)
    session = graphexec.InferenceSession(options.model, settings)
    results = dataset_of(dict(np.load(options.inputs)), options.batch_size).map_batches(
        Predictor,
        fn_constructor_args=(ray.put(session),),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=options.batch_size,
        num_cpus=options.cpus,
        num_gpus=options.gpus,
    )

    batches = list(results.iter_batches(batch_size=None))
    outputs: dict[str, Any] = {
        name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]
    }
    order = np.argsort(outputs.pop(ROW))
    np.savez(options.outputs, **{name: column[order] for name, column in outputs.items()})


if __name__ == "__main__":
    main()
