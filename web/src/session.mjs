// InferenceSession: a model and its executor.
/** @import * as api from "./graphexec.mjs" */
/** @import { Scratch } from "./heap.mjs" */
/** @import { Hooks, Lane } from "./runtime.mjs" */
import { copyOutput, faultOf } from "./buffers.mjs";
import { resolve } from "./download.mjs";
import { GraphexecError, messageOf } from "./errors.mjs";
import { Folder } from "./files.mjs";
import { bytesOf } from "./heap.mjs";
import { Providers } from "./providers.mjs";
import { getRuntime } from "./runtime.mjs";
import { typeWithCode } from "./types.mjs";
import { HOST, readHeader, readValue, TENSOR_BYTES, WEBGPU, writeValue } from "./values.mjs";
import { bufferOf, lend, release } from "./webgpu.mjs";

/** All but the first two only tune ONNX Runtime. */
const OPTIONS = `externalData preferredOutputLocation graphOptimizationLevel freeDimensionOverrides
    enableGraphCapture enableCpuMemArena enableMemPattern executionMode intraOpNumThreads
    interOpNumThreads logId logVerbosityLevel`.split(/\s+/);
const RUN_OPTIONS = "signal terminate logSeverityLevel logVerbosityLevel tag extra".split(" ");

/** @typedef {{ name: string, type: number, hasDefault: boolean, shape: (number | string)[] }} Port */
/** @typedef {{ name: string, label: number, tensor: number, buffer?: GPUBuffer }} Feed */
/** @typedef {Map<string, api.Tensor | null>} Fetches */

/** @param {Port} port @returns {api.InferenceSession.ValueMetadata} */
function metadataOf({ name, type: code, shape }) {
    const type = typeWithCode(code)?.name;
    return type ? { name, isTensor: true, type, shape } : { name, isTensor: false };
}

/**
 * Fills a folder with the model's files, and gives the model's path in it.
 * @param {Folder} folder @param {api.FileSource} model @param {URL | undefined} url
 * @param {api.InferenceSession.SessionOptions} options
 */
async function gather(folder, model, url, options) {
    const data = (options.externalData ?? []).map((entry) =>
        typeof entry === "string" ? { path: entry, data: entry } : entry,
    );
    const name = url?.pathname.match(/^\/(?:.*\/)?([^/]{1,200})$/)?.[1] ?? "model.onnx";
    await Promise.all([
        folder.add(name, model),
        ...data.map((one) => folder.add(one.path, one.data)),
    ]);
    return name;
}

/** @implements {api.InferenceSession} */
export class Session {
    #lane;
    #folder;
    #providers;
    #model = 0;
    #executor = 0;
    #isReleased = false;
    /** @type {Port[]} */
    #inputs = [];
    /** @type {Set<string>} */
    #outputsOnGpu = new Set();
    /** @type {string[]} */
    inputNames = [];
    /** @type {string[]} */
    outputNames = [];
    /** @type {api.InferenceSession.ValueMetadata[]} */
    inputMetadata = [];
    /** @type {api.InferenceSession.ValueMetadata[]} */
    outputMetadata = [];
    /** @type {api.Backend[]} */
    backends = [];

    /** @param {Lane} lane @param {Folder} folder @param {Providers} providers */
    constructor(lane, folder, providers) {
        this.#lane = lane;
        this.#folder = folder;
        this.#providers = providers;
    }

    /** @param {api.FileSource} source @param {any[]} rest */
    static async create(source, ...rest) {
        /** @type {api.InferenceSession.SessionOptions} */
        const options = rest.find((given) => typeof given === "object" && given) ?? {};
        const [offset, length] = rest.filter((given) => typeof given === "number");
        const model =
            offset === undefined
                ? source
                : new Uint8Array(/** @type {ArrayBuffer} */ (source), offset, length);
        const url = typeof model === "string" || model instanceof URL ? resolve(model) : undefined;
        const lane = (await getRuntime()).sessions;
        const session = new Session(
            lane,
            new Folder(url, options),
            new Providers(options, OPTIONS),
        );
        try {
            await session.#providers.choose(options.executionProviders);
            await session.#load(await gather(session.#folder, model, url, options));
            session.#placeOutputs(options.preferredOutputLocation);
            await lane.queue(() => session.#open());
            return session;
        } catch (error) {
            await session.release();
            throw error;
        }
    }

    get notices() {
        return this.#providers.notices;
    }

    get device() {
        return this.#providers.connection?.device;
    }

    /** @param {string} describer @param {number} object */
    #report(describer, object) {
        const { exchange, exports } = this.#lane.runtime;
        return exchange.report(() => exports[describer](object));
    }

    /** @param {string} name */
    async #load(name) {
        const lane = this.#lane;
        const path = `${this.#folder.root}/${name}`;
        this.#model = await this.#folder.load(
            () =>
                lane.queue(() =>
                    lane.withScratch((scratch) =>
                        lane.make("gx_model_load", [scratch.text(path), 0]),
                    ),
                ),
            (model) => lane.queue(() => lane.destroy("gx_model_free", model)),
        );
        this.#folder.remove(name); // all of it has been read
        /** @type {{ inputs: Port[], outputs: Port[] }} */
        const { inputs, outputs } = this.#report("describeModel", this.#model);
        const required = inputs.filter((port) => !port.hasDefault);
        this.#inputs = inputs;
        this.inputNames = required.map((port) => port.name);
        this.inputMetadata = required.map(metadataOf);
        this.outputNames = outputs.map((port) => port.name);
        this.outputMetadata = outputs.map(metadataOf);
    }

    /** @param {api.InferenceSession.SessionOptions["preferredOutputLocation"]} preferred */
    #placeOutputs(preferred = {}) {
        const places =
            typeof preferred === "string"
                ? this.outputNames.map((name) => [name, preferred])
                : Object.entries(preferred);
        for (const [name, place] of places) {
            if (!["cpu", "cpu-pinned", "gpu-buffer"].includes(place)) {
                throw new TypeError(
                    `preferredOutputLocation is '${place}', not 'cpu' or 'gpu-buffer'`,
                );
            }
            if (place === "gpu-buffer" && this.device) this.#outputsOnGpu.add(name);
        }
        if (!this.device && places.some(([, place]) => place === "gpu-buffer")) {
            this.#providers.notice(
                "the outputs are on the CPU, since the session has no GPUDevice",
            );
        }
    }

    async #open() {
        this.#executor = await this.#lane.withScratch((scratch) =>
            this.#lane.make("openExecutor", [this.#model], {
                options: this.#providers.callOptions(scratch),
            }),
        );
        this.backends = this.#report("describeBackends", this.#executor);
    }

    async #close() {
        const executor = this.#executor;
        this.#executor = 0;
        await this.#lane.destroy("gx_executor_close", executor);
    }

    /**
     * Copies the feeds at once, and queues the work on them.
     * @template T
     * @param {api.InferenceSession.FeedsType} given
     * @param {(feeds: Feed[], scratch: Scratch) => Promise<T>} work
     * @param {boolean} takesBuffers
     */
    async #withFeeds(given, work, takesBuffers) {
        if (this.#isReleased) throw new Error("the session has been released");
        if (this.#lane.runtime.failure) throw this.#lane.runtime.failure;
        if (typeof given !== "object" || !given || Array.isArray(given) || "gpuBuffer" in given) {
            throw new TypeError("the feeds must be an object with a Tensor for each input's name");
        }
        /** @type {number[]} */
        const lent = [];
        /** @param {Scratch} scratch @param {string} name @returns {Feed} */
        const write = (scratch, name) => {
            /** @type {GPUBuffer | undefined} */
            let buffer;
            /** @param {GPUBuffer} own */
            const lendOne = (own) => {
                buffer = own;
                return lent[lent.push(lend(own)) - 1];
            };
            try {
                const tensor = writeValue(
                    scratch,
                    given[name],
                    takesBuffers && this.device ? lendOne : undefined,
                );
                return { name, label: scratch.text(name), tensor, buffer };
            } catch (cause) {
                const code = cause instanceof GraphexecError ? cause.code : "INVALID_INPUT";
                throw new GraphexecError(code, `input '${name}': ${messageOf(cause)}`, { cause });
            }
        };
        try {
            return await this.#lane.withScratch((scratch) => {
                const names = Object.keys(given).filter((name) => given[name] !== undefined);
                const feeds = names.map((name) => write(scratch, name));
                return this.#lane.queue(() => work(feeds, scratch));
            });
        } catch (error) {
            throw this.#folder.explain(error);
        } finally {
            lent.forEach(release);
        }
    }

    /** @template T @param {Feed[]} feeds @param {() => Promise<T>} work */
    async #whileBound(feeds, work) {
        const lane = this.#lane;
        if (!this.#executor) {
            await this.#providers.reconnect();
            await this.#open();
        }
        const bound = [];
        try {
            for (const { label, tensor } of feeds) {
                await lane.call("gx_executor_set_input", [this.#executor, label, tensor]);
                bound.push(label);
            }
            return await work();
        } catch (error) {
            throw await this.#afterFailure(error, feeds);
        } finally {
            for (const label of this.#executor && !lane.runtime.failure ? bound : []) {
                await lane.call("gx_executor_set_input", [this.#executor, label, 0]);
            }
        }
    }

    /**
     * A device's errors arrive late, so the executor may rely on work that failed: the next run
     * opens another. Gives the error to throw.
     * @param {unknown} error @param {Feed[]} feeds
     */
    async #afterFailure(error, feeds) {
        const connection = this.#providers.connection;
        const code = error instanceof GraphexecError ? error.code : "";
        if (!connection || !["DEVICE_ERROR", "DEVICE_LOST", "NO_MEMORY"].includes(code))
            return error;
        await this.#close();
        if (connection.loss) {
            return new GraphexecError("DEVICE_LOST", `${messageOf(error)} (${connection.loss})`);
        }
        for (const { name, buffer } of feeds) {
            const fault = buffer && (await faultOf(connection.device, buffer));
            if (fault) {
                const message = `input '${name}': its GPUBuffer cannot be used: ${fault}`;
                return new GraphexecError("INVALID_INPUT", message, { cause: error });
            }
        }
        return error;
    }

    /** @param {any} fetches @returns {Fetches | undefined} undefined if it holds options instead */
    #readFetches(fetches) {
        if (fetches === undefined) return undefined;
        const isList = Array.isArray(fetches);
        const names = isList ? fetches : Object.keys(fetches);
        const isOption = (/** @type {string} */ name) =>
            RUN_OPTIONS.includes(name) && !this.outputNames.includes(name);
        if (!isList && names.every(isOption)) return undefined;
        if (names.length === 0) throw new TypeError("the fetches name no output");
        for (const name of names) {
            if (!this.outputNames.includes(name)) {
                const message = `the model has no output '${name}'; it has ${this.outputNames.join(", ")}`;
                throw new GraphexecError("INVALID_ARGUMENT", message);
            }
        }
        return new Map(names.map((name) => [name, isList ? null : fetches[name]]));
    }

    /** @param {api.InferenceSession.FeedsType} given @param {any} [second] @param {any} [third] */
    async run(given, second, third) {
        const named = this.#readFetches(second);
        const fetches = named ?? new Map(this.outputNames.map((name) => [name, null]));
        /** @type {api.InferenceSession.RunOptions} */
        const options = (named ? third : (third ?? second)) ?? {};
        /** @type {Hooks} */
        const hooks = { isCancelled: () => Boolean(options.terminate || options.signal?.aborted) };
        /** @param {Scratch} scratch */
        const work = async (scratch) => {
            await this.#want(fetches);
            await this.#lane.call("gx_executor_run", [this.#executor], hooks);
            return this.#collect(fetches, scratch.allocate(TENSOR_BYTES));
        };
        return this.#withFeeds(
            given,
            (feeds, scratch) => this.#whileBound(feeds, () => work(scratch)),
            true,
        );
    }

    /** @param {Fetches} [fetches] all if left out */
    async #want(fetches) {
        for (const [index, name] of this.outputNames.entries()) {
            const isWanted = Number(fetches?.has(name) ?? true);
            await this.#lane.call("gx_executor_want_output", [this.#executor, index, isWanted]);
        }
    }

    /** @param {Fetches} fetches @param {number} out room for a gx_tensor */
    async #collect(fetches, out) {
        /** @type {Promise<void>[]} */
        const copies = [];
        const outputs = [];
        try {
            for (const [name, target] of fetches) {
                outputs.push([name, await this.#output(name, target, out, copies)]);
            }
        } finally {
            await Promise.allSettled(copies);
        }
        await Promise.all(copies);
        return Object.fromEntries(outputs);
    }

    /**
     * @param {string} name @param {api.Tensor | null} target @param {number} out
     * @param {Promise<void>[]} copies gets the check of a copy on the GPU
     */
    async #output(name, target, out, copies) {
        const { heap } = this.#lane.runtime;
        const which = [this.#executor, this.outputNames.indexOf(name)];
        await this.#lane.call("gx_executor_output_shape", [...which, out]);
        const { type, dims } = readHeader(heap, out);
        if (target && (target.type !== type?.name || `${target.dims}` !== `${dims}`)) {
            const message = `output '${name}' is ${type?.name} [${dims}], and the tensor for it`;
            throw new GraphexecError(
                "INVALID_ARGUMENT",
                `${message} is ${target.type} [${target.dims}]`,
            );
        }
        const isOnGpu = target ? target.location === "gpu-buffer" : this.#outputsOnGpu.has(name);
        if (isOnGpu && type && type.name !== "string") {
            await this.#lane.call("gx_executor_output", [...which, WEBGPU, out]);
            const { data } = readHeader(heap, out);
            const output = { name, type, dims, buffer: data ? bufferOf(data) : undefined };
            const { tensor, done } = copyOutput(
                /** @type {GPUDevice} */ (this.device),
                output,
                target?.gpuBuffer,
            );
            copies.push(done);
            done.catch(() => {}); // it is awaited only once all outputs are taken
            return target ?? tensor;
        }
        await this.#lane.call("gx_executor_output", [...which, HOST, out]);
        const value = readValue(heap, out);
        if (!target) return value;
        if (Array.isArray(target.data)) Object.assign(target.data, value.data);
        else bytesOf(target.data).set(bytesOf(value.data));
        return target;
    }

    /** @param {api.InferenceSession.FeedsType} given @returns {Promise<api.Plan>} */
    plan(given) {
        const work = async () => {
            await this.#want();
            return this.#report(
                "describePlan",
                await this.#lane.make("gx_executor_plan", [this.#executor]),
            );
        };
        return this.#withFeeds(given, (feeds) => this.#whileBound(feeds, work), true);
    }

    /** @param {api.InferenceSession.FeedsType} given @returns {Promise<api.Check>} */
    check(given) {
        /** Binding the feeds has checked their names. @param {Feed[]} feeds @param {Scratch} scratch */
        const work = async (feeds, scratch) => {
            const tensors = this.#inputs.map(
                (port) => feeds.find((feed) => feed.name === port.name)?.tensor ?? 0,
            );
            const parameters = [this.#model, scratch.copy(Uint32Array.from(tensors))];
            const check = await this.#lane.make("checkModel", parameters, {
                options: this.#providers.callOptions(scratch),
            });
            const report = this.#report("describeCheck", check);
            await this.#lane.destroy("gx_check_free", check);
            return report;
        };
        return this.#withFeeds(
            given,
            (feeds, scratch) => this.#whileBound(feeds, () => work(feeds, scratch)),
            false,
        );
    }

    /** The runs that were started before are finished first. */
    release() {
        this.#isReleased = true;
        return this.#lane.queue(async () => {
            await this.#close();
            await this.#lane.destroy("gx_model_free", this.#model);
            this.#model = 0;
            this.#providers.close();
            this.#folder.close();
        });
    }
}
