// Tensors, on the CPU or in a GPUBuffer.
/** @import * as api from "./graphexec.mjs" */
/** @import { ElementType } from "./types.mjs" */
import { byteSize, elementCount, TYPES, typeNamed } from "./types.mjs";

/** @param {any} data */
function typeOf(data) {
    if (Array.isArray(data)) {
        if (typeof data[0] === "string") return typeNamed("string");
        if (typeof data[0] === "boolean") return typeNamed("bool");
    } else {
        const array = data instanceof Uint8ClampedArray ? Uint8Array : data?.constructor;
        const type = TYPES.find((one) => one.array === array || data instanceof one.array);
        if (type) return type;
    }
    throw new TypeError("the tensor's type cannot be told from its data; give it first");
}

/** @param {ElementType} type @param {any} data @returns {api.Tensor.DataType} */
function arrayOf(type, data) {
    if (data instanceof type.array) return data;
    const hasSameBits =
        (type.name === "float16" && data instanceof Uint16Array) ||
        (type.name === "uint8" && data instanceof Uint8ClampedArray);
    if (hasSameBits) return new type.array(data.buffer, data.byteOffset, data.length);
    // The numbers of a narrow float would be taken for its bits.
    if (Array.isArray(data) && (type.isPlain || !type.name.includes("float"))) {
        return type.name.endsWith("int64") ? type.array.from(data, BigInt) : type.array.from(data);
    }
    throw new TypeError(`the data of a ${type.name} tensor must be a ${type.array.name}`);
}

/** The items of a type's array that hold `count` elements. @param {ElementType} type @param {number} count */
function itemCount(type, count) {
    return type.isPlain ? count : byteSize(type, count) / type.array.BYTES_PER_ELEMENT;
}

/** Stands for the data of a tensor on the GPU, in the constructor. */
class OnGpu {
    /** @param {GPUBuffer} buffer @param {Omit<api.Tensor.GpuBufferOptions, "dims">} options */
    constructor(buffer, { download, dispose }) {
        this.buffer = buffer;
        this.download = download;
        this.dispose = dispose;
    }
}

/** @implements {api.Tensor} */
export class TensorImpl {
    /** @type {api.Tensor.DataType | undefined} */
    #data;
    /** @type {OnGpu | undefined} */
    #onGpu;
    /** @type {Promise<api.Tensor.DataType> | undefined} */
    #downloading;

    /** @param {any[]} given a type, which may be left out, then the data and the dims */
    constructor(...given) {
        const type = typeof given[0] === "string" ? typeNamed(given.shift()) : typeOf(given[0]);
        const [data, dims] = given;
        if (data instanceof OnGpu) this.#onGpu = data;
        else this.#data = arrayOf(type, data);
        const length = this.#data?.length;
        this.type = type.name;
        this.size = elementCount(dims ?? [length]);
        /** @type {readonly number[]} */
        this.dims = [...(dims ?? [length])];
        if (length !== undefined && length !== itemCount(type, this.size)) {
            const wanted = `a ${type.name} tensor of dims [${this.dims}] takes ${itemCount(type, this.size)}`;
            throw new RangeError(`${wanted} items of data, not ${length}`);
        }
    }

    /** @param {GPUBuffer} buffer @param {api.Tensor.GpuBufferOptions} options */
    static fromGpuBuffer(buffer, options) {
        if (typeof buffer?.mapAsync !== "function") throw new TypeError("that is not a GPUBuffer");
        if (options.dataType === "string") throw new TypeError("strings cannot be in a GPUBuffer");
        return new TensorImpl(
            options.dataType ?? "float32",
            new OnGpu(buffer, options),
            options.dims,
        );
    }

    /** @returns {api.Tensor.DataLocation} */
    get location() {
        if (this.#data) return "cpu";
        return this.#onGpu ? "gpu-buffer" : "none";
    }

    /** @param {string} otherwise */
    #absence(otherwise) {
        return new Error(this.location === "none" ? "the tensor has been disposed of" : otherwise);
    }

    get data() {
        if (!this.#data)
            throw this.#absence("the tensor is on the GPU; await getData() for its data");
        return this.#data;
    }

    get gpuBuffer() {
        if (!this.#onGpu) throw this.#absence("the tensor is on the CPU, and has no GPUBuffer");
        return this.#onGpu.buffer;
    }

    async getData(releaseData = false) {
        if (!this.#data) {
            if (!this.#onGpu?.download) throw this.#absence("the tensor was given no `download`");
            this.#downloading ??= this.#onGpu.download().finally(() => {
                this.#downloading = undefined;
            });
            this.#data = await this.#downloading;
        }
        if (releaseData) this.#leaveGpu();
        return this.#data;
    }

    /** The result does not own a buffer that it shares. @param {readonly number[]} dims */
    reshape(dims) {
        if (elementCount(dims) !== this.size) {
            throw new RangeError(`dims [${this.dims}] cannot be reshaped to [${dims}]`);
        }
        if (this.#data) return new TensorImpl(this.type, this.#data, dims);
        const download = this.#onGpu?.download;
        return TensorImpl.fromGpuBuffer(this.gpuBuffer, { dataType: this.type, dims, download });
    }

    #leaveGpu() {
        this.#onGpu?.dispose?.();
        this.#onGpu = undefined;
    }

    dispose() {
        if (this.#downloading) throw new Error("the tensor is being downloaded");
        this.#leaveGpu();
        this.#data = undefined;
    }
}
