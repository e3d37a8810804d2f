// WebAssembly's memory. Addresses from 2 GiB on arrive as negative numbers, and a view of the
// memory is void once that has grown, so all access goes through here.
import { GraphexecError } from "./errors.mjs";

const ALIGNMENT = 64;
const MOST_BYTES = 2 ** 31 - ALIGNMENT;
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export class Heap {
    #exports;

    /** @param {Record<string, any>} exports */
    constructor(exports) {
        this.#exports = exports;
    }

    /** @returns {ArrayBuffer} */
    get buffer() {
        return this.#exports.memory.buffer;
    }

    /** @param {number} address @param {number} size */
    bytes(address, size) {
        return new Uint8Array(this.buffer, address >>> 0, size >>> 0);
    }

    /** @param {number} address @param {number} count */
    words(address, count) {
        return new Uint32Array(this.buffer, address >>> 0, count);
    }

    /** @param {number} address @param {number} count */
    integers(address, count) {
        return new BigInt64Array(this.buffer, address >>> 0, count);
    }

    /** @param {number} address @param {number} [size] left out for text that ends in a zero byte */
    text(address, size) {
        const length = size ?? new Uint8Array(this.buffer, address >>> 0).indexOf(0);
        return decoder.decode(this.bytes(address, length));
    }

    /**
     * Cuts the text to fit, and ends it in a zero byte.
     * @param {string} text @param {number} address @param {number} room
     */
    writeText(text, address, room) {
        const { written } = encoder.encodeInto(text, this.bytes(address, room - 1));
        this.bytes(address, room)[written] = 0;
    }

    /** Gives 0 when memory runs out. @param {number} size */
    tryAllocate(size) {
        const whole = Math.ceil((size || 1) / ALIGNMENT) * ALIGNMENT;
        return size > MOST_BYTES ? 0 : this.#exports.aligned_alloc(ALIGNMENT, whole) >>> 0;
    }

    /** @param {number} address */
    free(address) {
        this.#exports.free(address);
    }
}

/** Memory that is freed together. */
export class Scratch {
    /** @type {number[]} */
    #addresses = [];

    /** @param {Heap} heap */
    constructor(heap) {
        this.heap = heap;
    }

    /** @param {number} size */
    allocate(size) {
        const address = this.heap.tryAllocate(size);
        if (!address) {
            throw new GraphexecError("NO_MEMORY", `WebAssembly has no room for ${size} more bytes`);
        }
        this.#addresses.push(address);
        return address;
    }

    /** @param {ArrayBufferView} view */
    copy(view) {
        const address = this.allocate(view.byteLength);
        this.heap.bytes(address, view.byteLength).set(bytesOf(view));
        return address;
    }

    /** @param {string} text */
    text(text) {
        return this.copy(encoder.encode(`${text}\0`));
    }

    free() {
        for (const address of this.#addresses.splice(0)) this.heap.free(address);
    }
}

/** @param {ArrayBufferView | ArrayBufferLike} source */
export function bytesOf(source) {
    return ArrayBuffer.isView(source)
        ? new Uint8Array(source.buffer, source.byteOffset, source.byteLength)
        : new Uint8Array(source);
}
