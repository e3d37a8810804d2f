// A program as users of onnxruntime-web write it. tsc checks it against our types; it is not run.
import * as ort from "graphexec";

ort.env.wasm.numThreads = 1;
const options: ort.InferenceSession.SessionOptions = {
    executionProviders: [{ name: "webgpu", device: await ort.env.webgpu.device }, "wasm"],
    externalData: ["model.onnx.data", { path: "more", data: new Uint8Array(4) }],
    graphOptimizationLevel: "all",
    preferredOutputLocation: { y: "gpu-buffer" },
};
const session: ort.InferenceSession = await ort.InferenceSession.create("model.onnx", options);
const ids: ort.TypedTensor<"int64"> = new ort.Tensor("int64", [1n, 2n], [1, 2]);
const feeds: Record<string, ort.Tensor> = { ids, x: new ort.Tensor(new Float32Array(2)) };
const { y } = await session.run(feeds, ["y"]);
export const results: [bigint, readonly number[], GPUBuffer] = [ids.data[0], y.dims, y.gpuBuffer];

const decoder = await ort.Decoder.create("folder/");
for await (const token of decoder.generate({ maxTokens: 2 })) await decoder.append([token.id]);

// @ts-expect-error there is no such type
new ort.Tensor("float", [1]);
// @ts-expect-error the array is of another type
new ort.Tensor("int32", new Float32Array(1));
// @ts-expect-error a feed is a tensor
await session.run({ x: 1 });
