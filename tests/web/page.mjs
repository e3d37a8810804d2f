// What the Python tests call in the page. Values cross as JSON, with numbers as base64.
import * as ort from "../package/graphexec.mjs";
import { typeNamed } from "../package/types.mjs";

function decode(value) {
    if (value === null) return null;
    if (Array.isArray(value)) return value.map(decode);
    if (value.keys) {
        const [keys, values] = [value.keys, value.values].map((member) => decode(member).data);
        return new Map(Array.from(keys, (key, index) => [key, values[index]]));
    }
    const { type, dims, data } = value;
    if (type === "string") return new ort.Tensor(type, data, dims);
    return new ort.Tensor(
        type,
        new (typeNamed(type).array)(Uint8Array.fromBase64(data).buffer),
        dims,
    );
}

async function encode(value) {
    if (value === null) return null;
    if (Array.isArray(value)) return Promise.all(value.map(encode));
    if (value instanceof Map) return Object.fromEntries(value);
    const data = await value.getData(true);
    const encoded = value.type === "string" ? data : new Uint8Array(data.buffer).toBase64();
    return { type: value.type, dims: value.dims, data: encoded };
}

async function mapValues(object, change) {
    const entries = Object.entries(object).map(async ([name, value]) => [
        name,
        await change(value),
    ]);
    return Object.fromEntries(await Promise.all(entries));
}

/** A software device that says it is a GPU, and so gets a GPU's kernels. It has the default limits. */
async function requestDisguised() {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    return Object.defineProperty(device, "adapterInfo", {
        value: { vendor: "a", architecture: "b" },
    });
}

/** The same, but each shader is only validated, and one that does nothing runs in its place. */
async function requestValidator() {
    const device = await requestDisguised();
    const idle = device.createShaderModule({ code: "@compute @workgroup_size(1) fn main() {}" });
    const compile = device.createComputePipelineAsync.bind(device);
    device.createComputePipelineAsync = ({ layout }) =>
        compile({ layout, compute: { module: idle } });
    return device;
}

const REQUESTS = { gpu: requestDisguised, validator: requestValidator };
const devices = {};

async function providers(name) {
    if (!REQUESTS[name]) return [name];
    devices[name] ??= REQUESTS[name]();
    return [{ name: "webgpu", device: await devices[name] }];
}

/** The outputs for each of the feeds, and how many nodes left the provider. */
async function runModel(url, provider, feeds) {
    const executionProviders = await providers(provider);
    const session = await ort.InferenceSession.create(url, { executionProviders });
    try {
        const outputs = [];
        let fallbacks = 0;
        for (const encoded of feeds) {
            const feed = await mapValues(encoded, decode);
            outputs.push(await mapValues(await session.run(feed), encode));
            fallbacks += (await session.plan(feed)).fallbackCount;
        }
        return { outputs, fallbacks, backend: session.backends[0] };
    } finally {
        await session.release();
    }
}

/** How a promise was rejected; null if it was not. */
function failure(promise) {
    return promise.then(
        () => null,
        ({ name, code, message }) => ({ name, code, message }),
    );
}

function upload(device, array, usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
    const descriptor = { label: "mine", size: array.byteLength, usage, mappedAtCreation: true };
    const buffer = device.createBuffer(descriptor);
    new array.constructor(buffer.getMappedRange()).set(array);
    buffer.unmap();
    return buffer;
}

Object.assign(globalThis, { ort, decode, encode, providers, runModel, failure, upload });
