"""The JavaScript interface of the package for browsers."""

import json
import re
import subprocess
import tarfile

import numpy as np
import onnx
import pytest
from harness import DIGITS, ROOT, make_model
from onnx import helper
from test_generate import QWEN, reference_logits

from models import reference
from web import BUILD, TOOLS, decode, encode

pytestmark = pytest.mark.web
X = np.arange(4, dtype=np.float32)
SAMPLE = np.load(DIGITS.with_name("sample.npy"))


@pytest.fixture
def sums(site):
    """The URL of a model that gives x + y and x * y."""
    nodes = [
        helper.make_node("Add", ["x", "y"], ["sum"], "add"),
        helper.make_node("Mul", ["x", "y"], ["product"], "multiply"),
    ]
    model = make_model(nodes, {"x": X, "y": X}, ["sum", "product"])
    for port in [*model.graph.input, *model.graph.output]:
        port.type.tensor_type.shape.dim[0].dim_param = "n"
    return site.publish(model)


@pytest.fixture
def dense(tmp_path, rng):
    """The path of a model with external data, and its matrix."""
    matrix = rng.standard_normal((4, 8192), np.float32)
    model = make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": matrix}
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="my data#1")
    return tmp_path / "model.onnx", matrix


def test_npm_packs_a_small_package(site, tmp_path):
    command = [
        TOOLS / "node",
        TOOLS / "npm",
        "pack",
        "--offline",
        "--no-update-notifier",
        "--cache",
        tmp_path / "cache",
    ]
    subprocess.run([*command, BUILD / "package"], cwd=tmp_path, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("graphexec-*.tgz"))) as archive:
        sizes = {member.name.removeprefix("package/"): member.size for member in archive}
        manifest = json.load(archive.extractfile("package/package.json"))
    assert manifest["exports"]["."]["default"] == "./graphexec.mjs"
    assert {path.name for path in (ROOT / "web" / "src").iterdir()} <= set(sizes)
    assert sizes["graphexec.wasm"] <= 3_000_000


def test_a_session_has_onnx_runtimes_interface(page, sums):
    assert page.do(
        """
        const session = await ort.InferenceSession.create(url, { executionProviders: ["wasm"] });
        const x = new ort.Tensor("float32", [1, 2, 3]);
        const running = session.run({ x, y: x });
        x.data.fill(7);
        const { sum } = await running;
        const only = await session.run({ x, y: x }, ["product"]);
        const mine = new ort.Tensor(new Float32Array(3));
        const filled = await session.run({ x, y: x }, { sum: mine }, { tag: "last" });
        await session.release();
        return {
            names: [session.inputNames, session.outputNames],
            metadata: session.inputMetadata[0],
            sum: [sum.type, sum.dims, sum.size, sum.location, [...sum.data]],
            only: Object.keys(only),
            filled: [filled.sum === mine, [...mine.data]],
            afterwards: (await failure(session.run({ x, y: x }))).message,
        };""",
        url=sums,
    ) == {
        "names": [["x", "y"], ["sum", "product"]],
        "metadata": {"name": "x", "isTensor": True, "type": "float32", "shape": ["n"]},
        "sum": ["float32", [3], 3, "cpu", [2, 4, 6]],
        "only": ["product"],
        "filled": [True, [14, 14, 14]],
        "afterwards": "the session has been released",
    }


def test_tensors_take_what_onnx_runtimes_do_and_refuse_the_rest(page):
    made, refused = page.do("""
        const { Tensor } = ort;
        const made = [
            new Tensor("int64", [1, 2n]), new Tensor([true, false]), new Tensor(["a"], []),
            new Tensor("float16", new Uint16Array([0x3e00])),
            new Tensor(new Uint8ClampedArray([9])),
            new Tensor("uint4", new Uint8Array([33, 3]), [3]),
            new Tensor("int8", [1, 2]).reshape([2, 1]),
        ].map((one) => `${one.type} [${one.dims}] ${one.data}`);
        const wrong = [["float32", [1], [2]], ["int32", new Float32Array(1)], ["bfloat16", [1]],
                       ["real", [1]], ["float32", [], [-1]], [[1, 2]]];
        const attempt = async (given) => new Tensor(...given);
        return [made, await Promise.all(wrong.map(attempt).map(failure))];
    """)
    assert made == [
        *("int64 [2] 1,2", "bool [2] 1,0", "string [] a", "float16 [1] 1.5", "uint8 [1] 9"),
        *("uint4 [3] 33,3", "int8 [2,1] 1,2"),
    ]
    assert [failure["name"] for failure in refused] == ["RangeError", *["TypeError"] * 5]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("url", "{}"),
        ("bytes", "{ externalData: [{ path: './my data#1', data: await data.bytes() }] }"),
        ("bytes.buffer", "{ externalData: [{ path: 'my data#1', data: await data.blob() }] }"),
        ("new Blob([bytes])", "{ externalData: [{ path: 'my data#1', data: data.url }] }"),
        (
            "Uint8Array.of(0, ...bytes).buffer, 1, bytes.length",
            "{ externalData: [{ path: 'my data#1', data: data.url }] }",
        ),
    ],
)
@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_a_model_and_its_data_come_from_any_source(page, dense, model, options, provider):
    path, matrix = dense
    y = page.do(
        f"""
        const bytes = await (await fetch(url)).bytes();
        const data = await fetch(url.replace("model.onnx", "my%20data%231"));
        const options = {{ ...{options}, executionProviders: [provider] }};
        const session = await ort.InferenceSession.create({model}, options);
        const {{ y }} = await session.run({{ x: decode(x) }});
        await session.release();
        return encode(y);""",
        url=page.site.publish(path),
        provider=provider,
        x=encode(X),
    )
    np.testing.assert_allclose(decode(y), X @ matrix, rtol=1e-5, atol=1e-5)


def test_loading_reports_its_progress_and_can_be_cancelled(page, dense):
    path, matrix = dense
    reports, cancelled = page.do(
        """
        const reports = [];
        const onProgress = (report) => reports.push(report);
        await (await ort.InferenceSession.create(url, { onProgress })).release();
        const control = new AbortController();
        const options = { signal: control.signal, onProgress: () => control.abort() };
        return [reports, await failure(ort.InferenceSession.create(url, options))];""",
        url=page.site.publish(path),
    )
    ends = [report for report in reports if report["loaded"] == report["total"]]
    assert [report["loaded"] for report in ends] == [path.stat().st_size, matrix.nbytes]
    assert ends[0]["url"].endswith("/model.onnx")
    assert cancelled["name"] == "AbortError"


def test_errors_name_their_cause(page, dense, sums):
    gather = make_model(
        [helper.make_node("Gather", ["x", "i"], ["y"], "pick")], {"x": X, "i": np.array([0])}
    )
    url = page.site.publish(dense[0])
    failures = page.do(
        """
        const create =
            (model) => ort.InferenceSession.create(model, { executionProviders: ["webgpu"] });
        const x = new ort.Tensor("float32", [1, 2, 3, 4]);
        const [adder, picker] = [await create(sums), await create(gather)];
        const failures = await Promise.all([
            create("/nowhere.onnx?token=secret"),
            create("/tests/"),
            create(new TextEncoder().encode("version https://git-lfs")),
            create(await (await fetch(url)).bytes()),
            adder.run({ x }),
            adder.run({ x, y: x, z: x }),
            adder.run({ x, y: new ort.Tensor("int32", [1]) }),
            adder.run({ x, y: 1 }),
            adder.run({ x, y: x }, ["total"]),
            picker.run({ x, i: new ort.Tensor("int64", [9]) }),
        ].map(failure));
        const { y } = await picker.run({ x, i: new ort.Tensor("int64", [2]) });
        await Promise.all([adder.release(), picker.release()]);
        return [...failures.map((one) => `${one.code}: ${one.message}`), `${y.data}`];""",
        url=url,
        sums=sums,
        gather=page.site.publish(gather),
    )
    patterns = [
        r"IO_ERROR: cannot fetch \S*/nowhere.onnx: the server said 404",
        r"IO_ERROR: cannot fetch \S*/tests/: the server sent a web page",
        r"INVALID_MODEL: model.onnx: .*Git LFS pointer",
        r"IO_ERROR: model.onnx: initializer 'w': cannot open 'my data#1': .*externalData",
        r"INVALID_INPUT: input 'y' is not set",
        r"INVALID_INPUT: the model has no input 'z'",
        r"INVALID_INPUT: input 'y' .*int32",
        r"INVALID_INPUT: input 'y': it is not a Tensor",
        r"INVALID_ARGUMENT: the model has no output 'total'",
        r"FAULT: node 'pick' \(Gather\): .*9",
        r"3$",
    ]
    for pattern, failure in zip(patterns, failures, strict=True):
        assert re.match(pattern, failure), failure


def test_the_plan_and_the_check_say_where_and_how_well_it_ran(page):
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"], "relu"),
        helper.make_node("Sqrt", ["wide"], ["root"], "root"),
    ]
    feed = {"x": X, "wide": np.array([-1.0])}
    plan, check, _ = page.do(
        """
        const session = await ort.InferenceSession.create(url, { executionProviders: ["webgpu"] });
        const feed = { x: decode(x), wide: decode(wide) };
        return Promise.all([session.plan(feed), session.check(feed), session.release()]);""",
        url=page.site.publish(make_model(nodes, feed, ["positive", "root"])),
        **{name: encode(value) for name, value in feed.items()},
    )
    assert [node["backend"] for node in plan["nodes"]] == ["webgpu", "cpu"]
    assert plan["nodes"][1]["declines"] == [
        {"backend": "webgpu", "reason": "WGSL has no 64-bit floats"}
    ]
    assert plan["fallbackCount"] == 1
    assert check["firstNonFinite"]["name"] == "root"
    assert check["valuesCompared"] >= 1


OWN_DEVICE = """
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const session = await ort.InferenceSession.create(url, {
        executionProviders: [{ name: "webgpu", device }],
        preferredOutputLocation: { sum: "gpu-buffer" },
    });
    const numbers = new Float32Array([1, 2, 3, 4]);
    const tensorIn =
        (buffer) => ort.Tensor.fromGpuBuffer(buffer, { dataType: "float32", dims: [4] });
    const x = tensorIn(upload(device, numbers));
"""


def test_tensors_stay_in_the_buffers_of_the_pages_device(page, sums):
    assert page.do(
        OWN_DEVICE
        + """
        const sums = [];
        for (let y = x; sums.length < 4; y = sums.at(-1))
            sums.push((await session.run({ x, y })).sum);
        const target = tensorIn(upload(device, numbers, 0x8c));
        await session.run({ x, y: x }, { product: target });
        const { product } = await session.run({ x, y: target });
        await session.release();
        const locations = [sums[0].location, product.location, session.device === device];
        return [locations, `${await sums[0].getData()}`,
                `${await sums[3].getData()}`, `${product.data}`];""",
        url=sums,
    ) == [["gpu-buffer", "cpu", True], "2,4,6,8", "5,10,15,20", "1,8,27,64"]


def test_a_bad_buffer_or_a_lost_device_is_an_error_that_names_it(page, sums):
    *failures, recovered, lost = page.do(
        OWN_DEVICE
        + """
        const other = await (await navigator.gpu.requestAdapter()).requestDevice();
        const destroyed = upload(device, numbers);
        for (let run = 0; run < 3; run++) await session.run({ x, y: tensorIn(destroyed) });
        destroyed.destroy();
        const results = [];
        for (const buffer of [destroyed, upload(other, numbers), upload(device, numbers.slice(2)),
                              upload(device, numbers, GPUBufferUsage.COPY_SRC)]) {
            results.push(await failure(session.run({ x, y: tensorIn(buffer) })));
        }
        results.push(`${(await session.run({ x, y: x })).product.data}`);
        device.destroy();
        results.push(await failure(session.run({ x, y: x })));
        await session.release();
        return results;""",
        url=sums,
    )
    causes = ['"mine".* destroyed', '"mine".* cannot be used with', "8 bytes", "Storage"]
    for cause, failure in zip(causes, failures, strict=True):
        assert re.match(f"input 'y': .*{cause}", failure["message"]), failure
    assert recovered == "1,4,9,16"
    assert lost["code"] == "DEVICE_LOST"


def test_a_session_goes_on_with_a_new_device_once_the_shared_one_is_lost(page, sums):
    lost, result = page.do(
        """
        const session = await ort.InferenceSession.create(url, { executionProviders: ["webgpu"] });
        const x = new ort.Tensor("float32", [1, 2]);
        await session.run({ x, y: x });
        session.device.destroy();
        const lost = await failure(session.run({ x, y: x }));
        const { sum } = await session.run({ x, y: x });
        await session.release();
        return [lost, `${sum.data}`];""",
        url=sums,
    )
    assert (lost["code"], result) == ("DEVICE_LOST", "2,4")


READ_DIGIT = """
    const executionProviders = ["webgpu", "wasm"];
    const session = await ort.InferenceSession.create(url, { executionProviders });
    const { digit } = await session.run({ image: decode(image) });
    const options = { executionProviders: ["webgpu"], noFallback: true };
    const refusal = await failure(ort.InferenceSession.create(url, options));
    return [Number(digit.data[0]), session.backends, session.notices, refusal.code];
"""


@pytest.mark.parametrize(
    ("removal", "cause"),
    [
        ("delete Navigator.prototype.gpu", "this browser does not have it"),
        ("GPU.prototype.requestAdapter = async () => null", "no adapter"),
        ("delete WebAssembly.Suspending; delete WebAssembly.promising", "JSPI"),
    ],
)
def test_with_no_webgpu_it_runs_on_the_cpu_and_says_so(page, removal, cause):
    script = page.call("Page.addScriptToEvaluateOnNewDocument", source=removal)
    try:
        page.reload()
        results = page.do(READ_DIGIT, url=page.site.publish(DIGITS), image=encode(SAMPLE))
        warnings = page.warnings()
        tokens = page.do(
            """const decoder = await ort.Decoder.create(url);
               await decoder.append([5, 9]);
               return Array.fromAsync(decoder.generate({ maxTokens: 1 }), ({ id }) => id);""",
            url=page.site.publish(QWEN),
        )
    finally:
        page.call("Page.removeScriptToEvaluateOnNewDocument", **script)
        page.reload()
    digit, backends, (notice,), refusal = results
    assert (digit, backends, refusal) == (2, ["cpu", "cpu_ref"], "UNAVAILABLE")
    assert re.search(f"{cause}.*runs on the CPU", notice)
    assert warnings == [f"graphexec: {notice}"]
    assert tokens == [reference_logits(QWEN, [5, 9])[-1].argmax()]


def test_a_long_run_on_the_cpu_lets_the_page_work_and_cancel_it(page):
    endless = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> g (int64 turns, float[1] x) => (float[1] y) {
            y = Loop(turns, "", x)
            <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] c) {
                on = Identity(go)  c = Neg(a) }> }""")
    cancelled, result = page.do(
        """
        const session = await ort.InferenceSession.create(url, { executionProviders: ["wasm"] });
        const x = new ort.Tensor("float32", [2]);
        const feed = (turns) => ({ turns: new ort.Tensor("int64", [turns], []), x });
        const signal = AbortSignal.timeout(50);
        const cancelled = await failure(session.run(feed(2 ** 50), { signal }));
        const { y } = await session.run(feed(3));
        await session.release();
        return [cancelled.code, y.data[0]];""",
        url=page.site.publish(endless),
    )
    assert (cancelled, result) == ("CANCELLED", -2)


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_a_decoder_streams_while_sessions_run_and_stops_with_its_loop(page, sums, provider):
    seen, refusal, kept, again = page.do(
        """
        const options = { executionProviders: [provider] };
        const files = Object.fromEntries(names.map((name) => [name, folder + name]));
        const decoder = await ort.Decoder.create(files, options);
        const session = await ort.InferenceSession.create(url, options);
        await decoder.append([5, 9]);
        const seen = [];
        let refusal;
        for await (const { id } of decoder.generate({ ignoreEnd: true })) {
            const x = new ort.Tensor("float32", [id]);
            seen.push((await session.run({ x, y: x })).sum.data[0] / 2);
            refusal = await failure(decoder.append([1]));
            if (seen.length === 3) break;
        }
        const kept = await decoder.tokens();
        await decoder.rewind(2);
        const [again] = await Array.fromAsync(decoder.generate({ maxTokens: 1, logits: true }));
        await Promise.all([decoder.release(), session.release()]);
        return [seen, refusal.message, kept, await encode(new ort.Tensor(again.logits))];""",
        url=sums,
        folder=page.site.publish(QWEN),
        names=[path.name for path in QWEN.iterdir()],
        provider=provider,
    )
    logits = reference_logits(QWEN, kept[:-1])[1:]
    assert kept == [5, 9, *seen] == [5, 9, *logits.argmax(-1)]
    assert "generating" in refusal
    assert reference.relative_error(decode(again), logits[0]) <= reference.FLOAT32_TOLERANCE


def test_decoders_generate_at_the_same_time(page):
    prompts = [[5, 9], [7], [1, 2, 3]]
    sequences = page.do(
        """
        const decoders = await Promise.all(prompts.map(() => ort.Decoder.create(url)));
        return Promise.all(decoders.map(async (decoder, index) => {
            await decoder.append(prompts[index]);
            for await (const _ of decoder.generate({ maxTokens: 12, ignoreEnd: true })) {
                for (let turn = 0; turn < index; turn++) await null;
            }
            return decoder.tokens().finally(() => decoder.release());
        }));""",
        url=page.site.publish(QWEN / "model.onnx"),
        prompts=prompts,
    )
    for prompt, tokens in zip(prompts, sequences, strict=True):
        chosen = reference_logits(QWEN, tokens[:-1]).argmax(-1).tolist()
        assert tokens == prompt + chosen[-12:]


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_200_sessions_leave_nothing_behind(page, dense, provider):
    def cycle(count):
        usage = page.do(
            """
            for (let turn = 0; turn < count; turn++) {
                const options = { executionProviders: [provider] };
                const session = await ort.InferenceSession.create(url, options);
                await session.run({ x: decode(x) });
                await session.release();
            }
            return ort.memoryUsage();""",
            url=url,
            provider=provider,
            count=count,
            x=encode(X),
        )
        for _ in range(2):  # the first frees what holds the browser's own objects
            page.call("HeapProfiler.collectGarbage")
        heap = page.call("Runtime.getHeapUsage")
        return usage, heap["usedSize"] + heap["embedderHeapUsedSize"] + heap["backingStorageSize"]

    url = page.site.publish(dense[0])
    page.reload()
    (before, heap_before), (after, heap_after) = cycle(10), cycle(200)
    assert after == before
    assert (after["gpuBytes"], after["gpuObjects"], after["files"]) == (0, 0, 0)
    assert (
        heap_after - heap_before < 1 << 20
    )  # code is still being optimised; the weights are 26 MB


def test_it_runs_in_node(site, dense):
    path, matrix = dense
    script = f"""
        import ort from "{(BUILD / "package" / "graphexec.mjs").as_uri()}";
        const session = await ort.InferenceSession.create("model.onnx");
        const {{ y }} = await session.run({{ x: new ort.Tensor("float32", {X.tolist()}) }});
        console.log(JSON.stringify([...y.data]));"""
    command = [TOOLS / "node", "--input-type=module"]
    done = subprocess.run(command, input=script, cwd=path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), X @ matrix, rtol=1e-5, atol=1e-5)


def test_it_runs_in_a_worker(page):
    script = f"""
        import * as ort from "{page.site.url}/package/graphexec.mjs";
        const url = "{page.site.url}{page.site.publish(DIGITS)}";
        const options = {{ executionProviders: ["webgpu"] }};
        const session = await ort.InferenceSession.create(url, options);
        const image = new ort.Tensor("float32", {SAMPLE.ravel().tolist()}, [1, 8, 8]);
        const {{ digit }} = await session.run({{ image }});
        postMessage([session.backends[0], Number(digit.data[0])]);"""
    assert page.do(
        """
        const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
        const worker = new Worker(url, { type: "module" });
        const event = await new Promise((done) => { worker.onmessage = worker.onerror = done; });
        worker.terminate();
        return event.data ?? event.message;""",
        script=script,
    ) == ["webgpu", 2]
