// Between JavaScript's values and the library's gx_tensor, whose five words are its type, memory,
// rank, shape and data.
/** @import * as api from "./graphexec.mjs" */
/** @import { Heap, Scratch } from "./heap.mjs" */
import { GraphexecError } from "./errors.mjs";
import { TensorImpl } from "./tensor.mjs";
import { byteSize, elementCount, MAP, NONE, SEQUENCE, typeNamed, typeWithCode } from "./types.mjs";

export const TENSOR_BYTES = 20;
export const HOST = 0; // values of gx_memory
export const WEBGPU = 2;

const encoder = new TextEncoder();

/** @param {Scratch} scratch @param {readonly string[]} strings */
function writeStrings(scratch, strings) {
    const encoded = strings.map((text) => encoder.encode(text));
    let next = scratch.allocate(encoded.reduce((size, bytes) => size + bytes.length, 0));
    const spans = new Uint32Array(2 * strings.length);
    for (const [index, bytes] of encoded.entries()) {
        scratch.heap.bytes(next, bytes.length).set(bytes);
        spans.set([next, bytes.length], 2 * index);
        next += bytes.length;
    }
    return scratch.copy(spans);
}

/** Any object with a tensor's members will do, such as one of ONNX Runtime's own. @param {Scratch} scratch @param {api.Tensor} tensor */
function writeElements(scratch, { type: name, dims, data }) {
    const type = typeNamed(name);
    const count = elementCount(dims);
    if (Array.isArray(data) && name === "string" && data.length === count) {
        return writeStrings(scratch, data);
    }
    if (
        ArrayBuffer.isView(data) &&
        name !== "string" &&
        data.byteLength === byteSize(type, count)
    ) {
        return scratch.copy(
            name === "bool"
                ? Uint8Array.from(/** @type {Uint8Array} */ (data), (flag) => Number(flag !== 0))
                : data,
        );
    }
    throw new TypeError(`its data is not that of a ${name} tensor of dims [${dims}]`);
}

/** A map's numbers are float32, as in all of ONNX's operators. @param {Map<unknown, unknown>} map */
function membersOf(map) {
    const [keys, values] = [[...map.keys()], [...map.values()]];
    /** @param {unknown} item @param {string} ofNumbers */
    const typeFor = (item, ofNumbers) =>
        ({ string: "string", bigint: "int64" })[/** @type {string} */ (typeof item)] ?? ofNumbers;
    return [
        new TensorImpl(typeFor(keys[0], "int64"), keys),
        new TensorImpl(typeFor(values[0], "float32"), values),
    ];
}

/**
 * @param {Scratch} scratch @param {any} value
 * @param {((buffer: GPUBuffer) => number) | undefined} lend gives the handle of a buffer
 * @returns {number[]}
 */
function wordsOf(scratch, value, lend) {
    /** @param {number} type @param {number} memory @param {readonly number[]} dims @param {number} data */
    const words = (type, memory, dims, data) => {
        const shape = scratch.copy(BigInt64Array.from(dims, BigInt));
        return [type, memory, dims.length, shape, data];
    };
    if (value === null) return words(NONE, HOST, [], 0);
    if (Array.isArray(value) || value instanceof Map) {
        const members = Array.isArray(value) ? value : membersOf(value);
        const data = Uint32Array.from(
            members.flatMap((member) => wordsOf(scratch, member, undefined)),
        );
        return words(
            Array.isArray(value) ? SEQUENCE : MAP,
            HOST,
            [members.length],
            scratch.copy(data),
        );
    }
    if (typeof value?.type !== "string" || !value.dims) throw new TypeError("it is not a Tensor");
    const { code } = typeNamed(value.type);
    if (value.location !== "gpu-buffer")
        return words(code, HOST, value.dims, writeElements(scratch, value));
    if (!lend) throw new TypeError("it is in a GPUBuffer, and must be on the CPU here");
    return words(code, WEBGPU, value.dims, lend(value.gpuBuffer));
}

/**
 * Gives the address of a gx_tensor that holds a copy of the value.
 * @param {Scratch} scratch @param {api.Value} value @param {(buffer: GPUBuffer) => number} [lend]
 */
export function writeValue(scratch, value, lend) {
    return scratch.copy(Uint32Array.from(wordsOf(scratch, value, lend)));
}

/** @param {Heap} heap @param {number} address of a gx_tensor */
export function readHeader(heap, address) {
    const [code, , rank, shape, data] = heap.words(address, TENSOR_BYTES / 4);
    const dims = rank ? Array.from(heap.integers(shape, rank), Number) : [];
    return { code, type: typeWithCode(code), dims, data };
}

/** A copy of a gx_tensor on the host. @param {Heap} heap @param {number} address @returns {any} */
export function readValue(heap, address) {
    const { code, type, dims, data } = readHeader(heap, address);
    const count = elementCount(dims);
    if (code === NONE) return null;
    if (code === SEQUENCE || code === MAP) {
        const members = Array.from({ length: count }, (_, index) =>
            readValue(heap, data + index * TENSOR_BYTES),
        );
        if (code === SEQUENCE) return members;
        const [keys, values] = members.map((member) => member.data ?? member);
        return new Map(Array.from(keys, (key, index) => [key, values[index]]));
    }
    if (!type) throw new GraphexecError("UNSUPPORTED", `element type ${code} has no array`);
    if (type.name === "string") {
        const spans = heap.words(data, 2 * count);
        const strings = Array.from({ length: count }, (_, index) =>
            heap.text(spans[2 * index], spans[2 * index + 1]),
        );
        return new TensorImpl("string", strings, dims);
    }
    const bytes = heap.bytes(data, byteSize(type, count)).slice();
    return new TensorImpl(type.name, new type.array(bytes.buffer), dims);
}
