// ONNX's element types, by ONNX Runtime's names for them.
/** @import { Tensor } from "./graphexec.mjs" */

/**
 * @typedef {object} ElementType
 * @property {Tensor.Type} name
 * @property {number} code ONNX's number, and the library's
 * @property {any} array the class that holds its data
 * @property {number} bits
 * @property {boolean} isPlain whether an item of its array is an element's value
 */

/** A name, a class, and for a type that is not plain its bits. In the order of their codes. */
const ROWS = /** @type {[Tensor.Type, any, number?][]} */ ([
    ["float32", Float32Array],
    ["uint8", Uint8Array],
    ["int8", Int8Array],
    ["uint16", Uint16Array],
    ["int16", Int16Array],
    ["int32", Int32Array],
    ["int64", BigInt64Array],
    ["string", Array],
    ["bool", Uint8Array],
    "Float16Array" in globalThis ? ["float16", Float16Array] : ["float16", Uint16Array, 16],
    ["float64", Float64Array],
    ["uint32", Uint32Array],
    ["uint64", BigUint64Array],
    ["complex64", Float32Array, 64],
    ["complex128", Float64Array, 128],
    ["bfloat16", Uint16Array, 16],
    ["float8e4m3fn", Uint8Array, 8],
    ["float8e4m3fnuz", Uint8Array, 8],
    ["float8e5m2", Uint8Array, 8],
    ["float8e5m2fnuz", Uint8Array, 8],
    ["uint4", Uint8Array, 4],
    ["int4", Int8Array, 4],
    ["float4e2m1", Uint8Array, 4],
    ["float8e8m0", Uint8Array, 8],
    ["uint2", Uint8Array, 2],
    ["int2", Int8Array, 2],
    ["float6e2m3", Uint8Array, 8],
    ["float6e3m2", Uint8Array, 8],
]);

/** @type {ElementType[]} */
export const TYPES = ROWS.map(([name, array, bits], index) => ({
    name,
    code: index + 1,
    array,
    bits: bits ?? 8 * (array.BYTES_PER_ELEMENT ?? 0),
    isPlain: bits === undefined,
}));

export const NONE = 0;
export const SEQUENCE = 1000;
export const MAP = 1001;

/** @param {string} name */
export function typeNamed(name) {
    const type = TYPES.find((candidate) => candidate.name === name);
    if (!type) throw new TypeError(`'${name}' is not a type of tensor`);
    return type;
}

/** @param {number} code @returns {ElementType | undefined} */
export function typeWithCode(code) {
    return TYPES[code - 1];
}

/** @param {ElementType} type @param {number} count */
export function byteSize(type, count) {
    return Math.ceil((count * type.bits) / 8);
}

/** @param {readonly number[]} dims */
export function elementCount(dims) {
    if (!Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0)) {
        throw new TypeError(`dims must be an array of whole numbers of at least 0, not [${dims}]`);
    }
    return dims.reduce((count, size) => count * size, 1);
}
