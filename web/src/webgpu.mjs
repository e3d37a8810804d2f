// The other side of backends/webgpu/runtime/browser/api.c: WebGPU's objects, by their handles.
//
// Asking whether an error scope stayed clean is a round trip to the browser's GPU process. So only
// a scope that made a pipeline or a large buffer is waited for. The others' errors are collected
// when the library waits for the queue, which it does before it hands out any result.
/** @import { Runtime } from "./runtime.mjs" */
import { messageOf } from "./errors.mjs";

const NO_ERROR = 1; // values of WGPUErrorType
const VALIDATION = 2;
const OUT_OF_MEMORY = 3;
const VALIDATION_FILTER = 1; // of WGPUErrorFilter
const COMPUTE_STAGE = 4;
const LARGE_BUFFER = 1 << 20;
const LOSS_PATIENCE_MS = 200;

/** Our flags for a buffer's usage are WebGPU's own. */
export const USAGE = { MAP_READ: 1, COPY_SRC: 4, COPY_DST: 8, STORAGE: 128 };

/** @typedef {{ type: number, message: string }} Failure */
/** @typedef {{ buffer: GPUBuffer, offset: number, size: number }} Range */

/** @type {Map<number, { object: any, users: number, drop?: () => void }>} */
const table = new Map();
let lastHandle = 0;
let bufferBytes = 0;

/** @param {unknown} object @param {() => void} [drop] is called when its last user has gone */
function add(object, drop) {
    do lastHandle = (lastHandle % 0x7fffffff) + 1;
    while (table.has(lastHandle));
    table.set(lastHandle, { object, users: 1, drop });
    return lastHandle;
}

/** @param {number} handle */
const get = (handle) => table.get(handle)?.object;

/** @param {number} handle */
function hold(handle) {
    const entry = table.get(handle);
    if (entry) entry.users++;
    return handle;
}

/** @param {number} handle */
export function release(handle) {
    const entry = table.get(handle);
    if (!entry || --entry.users > 0) return;
    table.delete(handle);
    entry.drop?.();
}

export function countGpuObjects() {
    return { gpuBytes: bufferBytes, gpuObjects: table.size };
}

/** @param {number} handle @returns {GPUBuffer} */
export const bufferOf = (handle) => get(handle).buffer;

/** @type {WeakMap<GPUBuffer, number>} */
const handlesOfLent = new WeakMap();

/**
 * A handle for a buffer of the page's. It stays the same while the library holds it, since a
 * recording is known by the handles that it binds.
 * @param {GPUBuffer} buffer
 */
export function lend(buffer) {
    const known = handlesOfLent.get(buffer);
    if (known) return hold(known);
    const handle = add({ buffer }, () => handlesOfLent.delete(buffer));
    handlesOfLent.set(buffer, handle);
    return handle;
}

/** @param {GPUDevice} device */
export function isSoftware({ adapterInfo }) {
    return Boolean(adapterInfo?.isFallbackAdapter) || adapterInfo?.architecture === "swiftshader";
}

/** @type {WeakMap<GPUDevice, { info?: { reason: string, message: string } }>} */
const losses = new WeakMap();

/** One watcher for each device, since `lost` keeps all its reactions alive. @param {GPUDevice} device */
function watchLoss(device) {
    let loss = losses.get(device);
    if (loss) return loss;
    loss = {};
    losses.set(device, loss);
    device.lost.then((info) => Object.assign(loss, { info }));
    return loss;
}

/** One session's use of a device. It is the library's adapter, device and queue. */
export class Connection {
    /** @type {Failure | undefined} The first that has not been reported. */
    #failure;
    /** @type {Map<Promise<unknown>, number>} What a poll waits for, and the submission it follows. */
    #pending = new Map();
    /** @type {Promise<unknown>[] | undefined} Set if the open scopes are to be waited for. */
    #awaitedWork;
    #openScopes = 0;
    #loss;
    #isClosed = false;
    submissions = 0;

    /** @param {GPUDevice} device */
    constructor(device) {
        this.device = device;
        this.handle = add(this);
        this.#loss = watchLoss(device);
    }

    /** The browser's words, once the device is lost. */
    get loss() {
        return this.#loss.info && (this.#loss.info.message || this.#loss.info.reason);
    }

    close() {
        if (!this.#isClosed) release(this.handle);
        this.#isClosed = true;
    }

    /** @param {unknown} error @param {number} [type] */
    fail(error, type = VALIDATION) {
        if (error) this.#failure ??= { type, message: messageOf(error) };
    }

    /** @param {Promise<unknown>} work which a poll then waits for */
    track(work) {
        /** @type {Promise<unknown>} */
        const done = work.catch((error) => this.fail(error)).then(() => this.#pending.delete(done));
        this.#pending.set(done, this.submissions);
        return done;
    }

    /** Has the open scopes waited for, and `work` with them. @param {Promise<unknown>} [work] */
    awaitScopes(work) {
        this.#awaitedWork ??= [];
        if (work) this.#awaitedWork.push(this.track(work));
    }

    /** @param {number} filter */
    pushScope(filter) {
        this.device.pushErrorScope(filter === VALIDATION_FILTER ? "validation" : "out-of-memory");
        this.#openScopes++;
    }

    /**
     * The outermost scope reports for all. So none is open while the call is suspended, when the
     * page may use the device's scopes itself.
     * @returns {Failure | undefined | Promise<Failure | undefined>}
     */
    popScope() {
        const isOutermost = --this.#openScopes === 0;
        const type = isOutermost ? VALIDATION : OUT_OF_MEMORY;
        const popped = this.track(
            this.device.popErrorScope().then((error) => this.fail(error, type)),
        );
        this.#awaitedWork?.push(popped);
        if (!isOutermost) return undefined;
        const work = this.#awaitedWork;
        this.#awaitedWork = undefined;
        return work ? Promise.all(work).then(() => this.#takeFailure()) : this.#takeFailure();
    }

    /** The library knows a loss by these words, which are wgpu-native's. */
    #takeFailure() {
        const failure = this.#failure;
        this.#failure = undefined;
        return this.loss ? { type: VALIDATION, message: "the device is lost" } : failure;
    }

    /** A call may fail for a loss a little before the browser says that there was one. */
    async awaitLoss() {
        const patience = new Promise((resolve) => setTimeout(resolve, LOSS_PATIENCE_MS));
        await Promise.race([this.device.lost, patience]);
    }

    /** @param {number} last the latest submission that matters */
    async poll(last) {
        await Promise.all(
            [...this.#pending].filter(([, after]) => after <= last).map(([work]) => work),
        );
        return true;
    }

    /** @param {number} size @param {number} usage */
    makeBuffer(size, usage) {
        const buffer = this.device.createBuffer({ size, usage });
        if (size >= LARGE_BUFFER) this.awaitScopes();
        bufferBytes += size;
        return add({ buffer, connection: this }, () => {
            buffer.destroy();
            bufferBytes -= size;
        });
    }
}

/** @param {Range} left @param {Range} right */
function overlap(left, right) {
    return (
        left.buffer === right.buffer &&
        left.offset < right.offset + right.size &&
        right.offset < left.offset + left.size
    );
}

/**
 * A browser refuses writable bindings that overlap, and all of ours are writable. Only what a
 * kernel reads can overlap, as when two inputs are one buffer, so the later binding gets a copy.
 * @param {Connection} connection @param {object} layout
 * @param {(Range & { binding: number, handle: number })[]} ranges
 */
function makeGroup(connection, layout, ranges) {
    const held = ranges.map((range) => hold(range.handle));
    /** @type {{ from: Range, to: GPUBuffer }[]} */
    const copies = [];
    const entries = ranges.map(({ binding, buffer, offset, size }, index) => {
        const from = { buffer, offset, size };
        const isRepeated = ranges.slice(0, index).some((earlier) => overlap(earlier, from));
        if (!isRepeated) return { binding, resource: from };
        const spare = connection.makeBuffer(size, USAGE.STORAGE | USAGE.COPY_DST);
        held.push(spare);
        copies.push({ from, to: bufferOf(spare) });
        return { binding, resource: { buffer: bufferOf(spare) } };
    });
    const group = connection.device.createBindGroup({ layout, entries });
    return add({ group, copies }, () => held.forEach(release));
}

/** A compute pass, which is interrupted for the copies that a bind group needs. */
class Pass {
    /** @type {object | undefined} */
    #pipeline;

    /** @param {GPUCommandEncoder} encoder */
    constructor(encoder) {
        this.encoder = encoder;
        this.current = encoder.beginComputePass();
    }

    /** @param {object} pipeline */
    setPipeline(pipeline) {
        this.#pipeline = pipeline;
        this.current.setPipeline(pipeline);
    }

    /** @param {{ group: object, copies: { from: Range, to: GPUBuffer }[] }} bound */
    setGroup({ group, copies }) {
        if (copies.length > 0) {
            this.current.end();
            for (const { from, to } of copies) {
                this.encoder.copyBufferToBuffer(from.buffer, from.offset, to, 0, from.size);
            }
            this.current = this.encoder.beginComputePass();
            if (this.#pipeline) this.current.setPipeline(this.#pipeline);
        }
        this.current.setBindGroup(0, group);
    }
}

/** @param {Runtime} runtime @returns {Record<string, (...numbers: any[]) => unknown>} */
function makingImports(runtime) {
    /** @type {any[]} Of the layout or group that is made next. */
    const entries = [];
    return {
        hold,
        release,
        DeviceGetQueue: hold,
        limit: (device, name) => get(device).device.limits[runtime.heap.text(name)],
        hasHalves: (device) => get(device).device.features.has("shader-f16"),
        describe(adapter, name, room) {
            const { device } = get(adapter);
            const { vendor = "", architecture = "" } = device.adapterInfo ?? {};
            const text =
                architecture === "swiftshader" ? "SwiftShader" : `${vendor} ${architecture}`;
            runtime.heap.writeText(text, name, room);
            return isSoftware(device);
        },
        makeBuffer: (device, size, usage) => get(device).makeBuffer(size, usage),
        BufferGetSize: (buffer) => BigInt(bufferOf(buffer).size),
        BufferGetUsage: (buffer) => BigInt(bufferOf(buffer).usage),
        addLayoutEntry(binding, isUniform) {
            const type = isUniform ? "uniform" : "storage";
            entries.push({ binding, visibility: COMPUTE_STAGE, buffer: { type } });
        },
        makeLayout: (device) =>
            add(get(device).device.createBindGroupLayout({ entries: entries.splice(0) })),
        addGroupEntry(binding, handle, offset, size) {
            entries.push({ binding, handle, buffer: bufferOf(handle), offset, size });
        },
        makeGroup: (device, layout) => makeGroup(get(device), get(layout), entries.splice(0)),
        makeModule: (device, code, size) =>
            add(get(device).device.createShaderModule({ code: runtime.heap.text(code, size) })),
        makePipelineLayout: (device, layout) =>
            add(get(device).device.createPipelineLayout({ bindGroupLayouts: [get(layout)] })),
        // Made in the background, pipelines compile side by side and do not hold up drawing.
        makePipeline(device, layout, module, entry, size) {
            const connection = get(device);
            const made = { pipeline: undefined };
            const compute = { module: get(module), entryPoint: runtime.heap.text(entry, size) };
            const making = connection.device.createComputePipelineAsync({
                layout: get(layout),
                compute,
            });
            connection.awaitScopes(
                making.then(
                    (/** @type {object} */ pipeline) => Object.assign(made, { pipeline }),
                    async (/** @type {unknown} */ error) => {
                        const { messages } = await compute.module.getCompilationInfo();
                        throw (
                            messages.find((/** @type {any} */ one) => one.type === "error") ?? error
                        );
                    },
                ),
            );
            return add(made);
        },
    };
}

/** @param {Runtime} runtime @returns {Record<string, (...numbers: any[]) => unknown>} */
function commandImports(runtime) {
    return {
        DeviceCreateCommandEncoder: (device) => add(get(device).device.createCommandEncoder()),
        CommandEncoderCopyBufferToBuffer(encoder, from, fromOffset, to, toOffset, size) {
            const [start, end, bytes] = [fromOffset, toOffset, size].map(Number);
            get(encoder).copyBufferToBuffer(bufferOf(from), start, bufferOf(to), end, bytes);
        },
        CommandEncoderBeginComputePass: (encoder) => add(new Pass(get(encoder))),
        ComputePassEncoderSetPipeline: (pass, made) => get(pass).setPipeline(get(made).pipeline),
        ComputePassEncoderSetBindGroup: (pass, _index, group) => get(pass).setGroup(get(group)),
        ComputePassEncoderDispatchWorkgroups: (pass, x, y, z) =>
            get(pass).current.dispatchWorkgroups(x, y, z),
        ComputePassEncoderEnd: (pass) => get(pass).current.end(),
        CommandEncoderFinish: (encoder) => add(get(encoder).finish()),
        // A submission fails if a buffer of the page's was destroyed or mapped meanwhile.
        QueueSubmitForIndex(queue, count, list) {
            const connection = get(queue);
            const { device } = connection;
            device.pushErrorScope("validation");
            device.queue.submit([...runtime.heap.words(list, count)].map(get));
            connection.submissions++;
            connection.track(
                device
                    .popErrorScope()
                    .then((/** @type {unknown} */ error) => connection.fail(error)),
            );
            return BigInt(connection.submissions);
        },
        QueueWriteBuffer(queue, buffer, offset, data, size) {
            const bytes = runtime.heap.bytes(data, size);
            get(queue).device.queue.writeBuffer(bufferOf(buffer), Number(offset), bytes);
        },
    };
}

/** @param {Runtime} runtime @returns {Record<string, (...numbers: any[]) => unknown>} */
function waitingImports(runtime) {
    return {
        DevicePushErrorScope: (device, filter) => get(device).pushScope(filter),
        popScope(device, text, room) {
            /** @param {Failure | undefined} failure */
            const report = (failure) => {
                if (failure) runtime.heap.writeText(failure.message, text, room);
                return failure?.type ?? NO_ERROR;
            };
            const popped = get(device).popScope();
            return runtime.later(popped instanceof Promise ? popped.then(report) : report(popped));
        },
        poll: (device, last) => runtime.later(get(device).poll(Number(last))),
        whenDone(queue, callback, context) {
            const connection = get(queue);
            const answer = () => runtime.exports.answerDone(callback, context);
            connection.track(connection.device.queue.onSubmittedWorkDone().finally(answer));
        },
        // An answer that comes after the buffer was unmapped would go to freed memory.
        map(handle, size, callback, context) {
            const own = get(handle);
            const mapping = own.buffer.mapAsync(USAGE.MAP_READ, 0, size >>> 0);
            /** @param {boolean} isMapped */
            const answer = async (isMapped) => {
                if (own.mapping === mapping && !isMapped) await own.connection.awaitLoss();
                if (own.mapping === mapping) runtime.exports.answerMap(callback, context, isMapped);
            };
            own.mapping = mapping;
            own.connection.track(
                mapping.then(
                    () => answer(true),
                    () => answer(false),
                ),
            );
        },
        BufferGetConstMappedRange(handle, offset, size) {
            const own = get(handle);
            const isMapped = own.buffer.mapState === "mapped"; // destroying the device unmaps it
            own.copy = isMapped ? runtime.heap.tryAllocate(size) : 0;
            if (own.copy) {
                const range = own.buffer.getMappedRange(offset, size);
                runtime.heap.bytes(own.copy, size).set(new Uint8Array(range));
            }
            return own.copy;
        },
        BufferUnmap(handle) {
            const own = get(handle);
            runtime.heap.free(own.copy ?? 0);
            own.copy = own.mapping = undefined;
            own.buffer.unmap();
        },
    };
}

/** @param {Runtime} runtime */
export function webgpuImports(runtime) {
    return { ...makingImports(runtime), ...commandImports(runtime), ...waitingImports(runtime) };
}
