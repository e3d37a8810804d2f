"""The package for browsers in headless Chromium, served from a folder on the loopback address."""

import base64
import functools
import json
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
from browser import Browser
from harness import ROOT
from onnx import TensorProto, helper, numpy_helper

BUILD = ROOT / "build-web"
TOOLS = Path(os.environ.get("GX_WEB_TOOLS", ROOT / ".deps" / "web-tools")) / "bin"
WEBGPU_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]

TYPE_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
TYPE_NAMES |= {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}
PACKED = ("uint4", "int4", "float4e2m1", "uint2", "int2")


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        super().end_headers()


class Site:
    """Serves the package, the example, tests/web, and whatever a test publishes."""

    def __init__(self, folder):
        self.folder = folder
        self.published = 0
        for name in ("package", "example"):
            (folder / name).symlink_to(BUILD / name)
        (folder / "tests").symlink_to(ROOT / "tests" / "web")
        handler = functools.partial(Handler, directory=folder)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def publish(self, thing):
        """Gives the path on the site of a folder, of a file in its folder, or of a model."""
        self.published += 1
        place = self.folder / str(self.published)
        if isinstance(thing, onnx.ModelProto):
            place.mkdir()
            onnx.save(thing, place / "model.onnx")
            return f"/{place.name}/model.onnx"
        place.symlink_to(thing if thing.is_dir() else thing.parent)
        return f"/{place.name}/{'' if thing.is_dir() else thing.name}"


class Page(Browser):
    """tests/web/index.html, whose script puts `ort` and its helpers in the global scope."""

    def __init__(self, program, profile, site, flags=WEBGPU_FLAGS):
        super().__init__(program, profile, flags)
        self.call("Network.disable")  # which would keep each response
        self.site = site
        self.reload()

    def reload(self):
        self.open(f"{self.site.url}/tests/index.html")

    def do(self, body, **arguments):
        """Runs the body of an async function that has these arguments."""
        names = ", ".join(arguments)
        return self.evaluate(f"(async ({{{names}}}) => {{ {body} }})({json.dumps(arguments)})")

    def run(self, model, provider, *feeds):
        """For each feed its outputs by name, and the number of nodes that fell back."""
        report = self.do(
            "return runModel(url, provider, feeds).catch((error) => ({ error: `${error}` }))",
            url=model if isinstance(model, str) else self.site.publish(model),
            provider=provider,
            feeds=[{name: encode(value) for name, value in feed.items()} for feed in feeds],
        )
        assert "error" not in report, report["error"]
        assert report["backend"] == {"wasm": "cpu", "cpu_ref": "cpu_ref"}.get(provider, "webgpu")
        runs = [{name: decode(value) for name, value in run.items()} for run in report["outputs"]]
        return runs, report["fallbacks"]

    def warnings(self):
        calls = self.happened("Runtime.consoleAPICalled")
        return [call["args"][0]["value"] for call in calls if call["type"] == "warning"]


def encode(value):
    if value is None:
        return None
    if isinstance(value, list):
        return [encode(member) for member in value]
    if isinstance(value, dict):
        return {"keys": encode(np.array([*value])), "values": encode(np.array([*value.values()]))}
    tensor = numpy_helper.from_array(value)
    name = TYPE_NAMES[tensor.data_type]
    if name == "string":
        data = [text.decode() for text in tensor.string_data]
    else:
        data = base64.b64encode(tensor.raw_data if name in PACKED else value.tobytes()).decode()
    return {"type": name, "dims": value.shape, "data": data}


def decode(value):
    if value is None:
        return None
    if isinstance(value, list):
        return [decode(member) for member in value]
    if "dims" not in value:
        return value
    name, dims, code = value["type"], value["dims"], TYPE_CODES[value["type"]]
    if name == "string":
        return np.array(value["data"], object).reshape(dims)
    data = base64.b64decode(value["data"])
    if name in PACKED:
        return numpy_helper.to_array(TensorProto(dims=dims, data_type=code, raw_data=data))
    return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(code)).reshape(dims)
