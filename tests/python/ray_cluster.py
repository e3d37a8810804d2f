"""Runs examples/ray_batch.py on two Ray nodes on loopback, and notes who took each batch.

usage: ray_cluster.py FOLDER FATAL_ROW ARGUMENT...

The first worker that meets FATAL_ROW is killed. FOLDER gets a file NODE.PROCESS for each worker.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path
from unittest import mock

# No statistics, and loopback for every address.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.pop("RAY_ADDRESS", None)

import ray
from ray.cluster_utils import Cluster

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ray_batch.py"


def watched(example, folder, fatal_row):
    row_column = example["ROW"]

    class Watched(example["Predictor"]):
        def __call__(self, batch):
            node = ray.get_runtime_context().get_node_id()
            (folder / f"{node}.{os.getpid()}").touch()
            # Else one worker could finish it all while the other is still starting.
            deadline = time.monotonic() + 120
            while len(list(folder.glob("*.*"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            if fatal_row in batch[row_column] and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    return Watched


def main():
    folder, fatal_row = Path(sys.argv[1]), int(sys.argv[2])
    sys.argv[1:3] = []
    example_main = runpy.run_path(str(EXAMPLE))["main"]
    example = example_main.__globals__
    example["Predictor"] = watched(example, folder, fatal_row)

    cluster = Cluster()
    try:
        # Even with the dashboard and statistics off, its process would ask cloud providers'
        # metadata servers where it is, and report that it is off.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            for _ in range(2):
                cluster.add_node(num_cpus=3, node_ip_address="127.0.0.1", include_dashboard=False)
        cluster.wait_for_nodes()
        ray.init(address=cluster.address)
        example_main()
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
