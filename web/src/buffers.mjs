// Outputs in GPUBuffers, and what can be wrong with a buffer of the page's.
/** @import { ElementType } from "./types.mjs" */
import { GraphexecError, messageOf } from "./errors.mjs";
import { TensorImpl } from "./tensor.mjs";
import { byteSize, elementCount } from "./types.mjs";
import { USAGE } from "./webgpu.mjs";

const WORD = 4;
const WIDEST_ACCESS = 16; // of a kernel

/** @param {number} size @param {number} multiple */
const roundUp = (size, multiple) => Math.ceil(size / multiple) * multiple;

/**
 * Submits what `encode` gives an encoder, and resolves to the browser's error, if any.
 * @param {GPUDevice} device @param {(encoder: GPUCommandEncoder) => void} encode
 */
async function submit(device, encode) {
    device.pushErrorScope("validation");
    device.pushErrorScope("out-of-memory");
    const encoder = device.createCommandEncoder();
    encode(encoder);
    device.queue.submit([encoder.finish()]);
    const errors = await Promise.all([device.popErrorScope(), device.popErrorScope()]);
    return errors.find(Boolean)?.message;
}

/** @param {GPUDevice} device @param {GPUBuffer} buffer @param {ElementType} type @param {number} bytes */
async function download(device, buffer, type, bytes) {
    const size = roundUp(bytes, WORD);
    const staging = device.createBuffer({ size, usage: USAGE.MAP_READ | USAGE.COPY_DST });
    try {
        const [refusal] = await Promise.all([
            submit(device, (encoder) => encoder.copyBufferToBuffer(buffer, 0, staging, 0, size)),
            staging.mapAsync(USAGE.MAP_READ),
        ]);
        if (refusal) throw new Error(refusal);
        return new type.array(staging.getMappedRange().slice(0, bytes));
    } catch (cause) {
        const message = `the buffer of '${buffer.label}' cannot be read: ${messageOf(cause)}`;
        throw new GraphexecError("DEVICE_ERROR", message, { cause });
    } finally {
        staging.destroy();
    }
}

/**
 * Copies an output from the library's buffer, which the next run overwrites, to `target` or to a
 * new tensor. `done` settles once the browser has checked the copy.
 * @param {GPUDevice} device
 * @param {{ name: string, type: ElementType, dims: number[], buffer: GPUBuffer | undefined }} output
 * @param {GPUBuffer} [target]
 */
export function copyOutput(device, { name, type, dims, buffer }, target) {
    const bytes = byteSize(type, elementCount(dims));
    const usage = USAGE.STORAGE | USAGE.COPY_SRC | USAGE.COPY_DST;
    let made = /** @type {GPUBuffer} */ (target);
    const done = submit(device, (encoder) => {
        made ??= device.createBuffer({
            label: name,
            size: roundUp(bytes || 1, WIDEST_ACCESS),
            usage,
        });
        if (buffer && bytes > 0)
            encoder.copyBufferToBuffer(buffer, 0, made, 0, roundUp(bytes, WORD));
    }).then((refusal) => {
        if (refusal) throw new GraphexecError("DEVICE_ERROR", `output '${name}': ${refusal}`);
    });
    const tensor = TensorImpl.fromGpuBuffer(made, {
        dataType: type.name,
        dims,
        download: () => download(device, made, type, bytes),
        dispose: () => made.destroy(),
    });
    return { tensor, done };
}

/**
 * Why the device cannot use a buffer, as when it is destroyed, mapped or another device's.
 * @param {GPUDevice} device @param {GPUBuffer} buffer
 */
export async function faultOf(device, buffer) {
    const sink = device.createBuffer({ size: WORD, usage: USAGE.COPY_DST });
    const size = buffer.size < WORD ? 0 : WORD;
    const refusal = await submit(device, (encoder) =>
        encoder.copyBufferToBuffer(buffer, 0, sink, 0, size),
    );
    sink.destroy();
    return refusal?.split("\n")[0];
}
