"""Runs examples/ray_serve.py on a Ray node on loopback, and asks it through the openai client.

usage: ray_chat.py FOLDER
"""

import json
import os
import runpy
import socket
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

# No statistics, and loopback for every address.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.pop("RAY_ADDRESS", None)

import openai
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from graphexec.text import TextModel

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ray_serve.py"
SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}},
    "required": ["open"],
    "additionalProperties": False,
}


def check(client, folder):
    alone = TextModel(folder)
    bias = {alone.tokenizer.encode(letter)[0]: 50 for letter in string.ascii_letters}

    def messages(seed):
        return [{"role": "user", "content": "hello " * (1 + seed)}]

    def ask(seed, **more):
        settings = {"model": folder.name, "max_tokens": 12, "temperature": 1, "logit_bias": bias}
        return client.chat.completions.create(messages=messages(seed), seed=seed, **settings | more)

    assert [model.id for model in client.models.list()] == [folder.name]
    expected = [
        alone.generate(messages(n), 12, temperature=1, seed=n, bias=bias) for n in range(16)
    ]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, range(16)))
    assert [answer.choices[0].message.content for answer in answers] == expected
    assert {(a.choices[0].finish_reason, a.usage.completion_tokens) for a in answers} == {
        ("length", 12)
    }

    stop = expected[0][6:9]
    *chunks, last = ask(0, stop=stop, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == expected[0][: expected[0].index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.prompt_tokens == answers[0].usage.prompt_tokens

    form = {"type": "json_schema", "json_schema": {"name": "door", "schema": SCHEMA}}
    answer = ask(0, response_format=form, logit_bias=None, max_tokens=40)
    assert set(json.loads(answer.choices[0].message.content)) == {"open"}

    with ask(0, stream=True, max_tokens=500) as abandoned:
        next(abandoned)
    for name, value in {"n": 2, "presence_penalty": 1}.items():
        with pytest.raises(openai.BadRequestError, match=name):
            ask(0, **{name: value})
    with pytest.raises(openai.BadRequestError, match="top-p"):
        ask(0, top_p=2)
    with pytest.raises(openai.NotFoundError):
        ask(0, model="another")
    assert ask(0, n=1).choices[0].message.content == expected[0]


def main():
    folder = Path(sys.argv[1])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sys.argv += ["--replicas", "2", "--batch", "4", "--port", str(port)]

    cluster = Cluster()
    try:
        # As in ray_cluster.py, the dashboard's process would ask metadata servers where it is.
        with mock.patch.object(ray._private.node.Node, "start_api_server"):
            cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", include_dashboard=False)
        ray.init(address=cluster.address)
        runpy.run_path(str(EXAMPLE))["start"]()
        (replicas,) = serve.status().applications["default"].deployments.values()
        assert replicas.replica_states == {"RUNNING": 2}
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        check(client, folder)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
