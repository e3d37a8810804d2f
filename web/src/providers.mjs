// From ONNX Runtime's execution providers to our backends.
/** @import { CallOptions } from "./exchange.mjs" */
/** @import { LoadOptions } from "./graphexec.mjs" */
/** @import { Scratch } from "./heap.mjs" */
import { env, hasThePagesDevice } from "./environment.mjs";
import { GraphexecError, messageOf } from "./errors.mjs";
import { CAN_SUSPEND } from "./system.mjs";
import { Connection, isSoftware } from "./webgpu.mjs";

const BACKENDS = new Map([
    ["webgpu", "webgpu"],
    ["wasm", "cpu"],
    ["cpu", "cpu"],
    ["cpu_ref", "cpu_ref"],
]);
const LOAD_OPTIONS = "executionProviders noFallback onProgress signal logSeverityLevel".split(" ");

/** @type {Set<string>} */
const printed = new Set();

/** The backends of one session or decoder, and its device. */
export class Providers {
    /** @type {string[]} */
    notices = [];
    /** @type {Connection | undefined} */
    connection;
    /** @type {string[]} */
    #backends = [];
    #isDeviceGiven = false;
    #options;

    /** @param {LoadOptions} options @param {string[]} known the other options that the caller takes */
    constructor(options, known) {
        this.#options = {
            noFallback: options.noFallback,
            isQuiet: (options.logSeverityLevel ?? 2) > 2,
        };
        for (const [name, value] of Object.entries(options)) {
            if (value && !known.includes(name) && !LOAD_OPTIONS.includes(name)) {
                this.notice(`the option ${name} has no effect`);
            }
        }
    }

    /** @param {string} text */
    notice(text) {
        this.notices.push(text);
        const isQuiet =
            this.#options.isQuiet || env.logLevel === "error" || env.logLevel === "fatal";
        if (isQuiet || printed.has(text)) return;
        printed.add(text);
        console.warn(`graphexec: ${text}`);
    }

    /** @param {LoadOptions["executionProviders"]} asked */
    async choose(asked) {
        const isNamed = Boolean(asked?.length);
        for (const entry of asked?.length ? asked : ["webgpu"]) {
            const { name, device } =
                typeof entry === "string" ? { name: entry, device: undefined } : entry;
            const backend = BACKENDS.get(name);
            if (backend && this.#backends.includes(backend)) continue;
            let why = backend ? undefined : "the providers are webgpu, wasm, cpu and cpu_ref";
            if (backend === "webgpu") why = await this.#connect(device, isNamed);
            if (backend && !why) this.#backends.push(backend);
            else this.#passOver(name, why, isNamed);
        }
        if (!this.#backends.includes("cpu")) this.#backends.push("cpu");
    }

    /** @param {string} name @param {string | undefined} why @param {boolean} isNamed */
    #passOver(name, why, isNamed) {
        const text = `${name === "webgpu" ? "WebGPU" : `the provider '${name}'`} is not available (${why})`;
        if (isNamed && this.#options.noFallback && this.#backends.length === 0) {
            throw new GraphexecError("UNAVAILABLE", text);
        }
        this.notice(name === "webgpu" ? `${text}, so the model runs on the CPU` : text);
    }

    /** Gives the reason if it cannot. @param {GPUDevice | undefined} given @param {boolean} isNamed */
    async #connect(given, isNamed) {
        if (!CAN_SUSPEND) return "it needs WebAssembly's JSPI, which this browser does not have";
        try {
            const device = given ?? (await env.webgpu.device);
            if (!isNamed && !hasThePagesDevice() && isSoftware(device)) {
                return "its adapter is only software; name the provider webgpu to use that";
            }
            this.#isDeviceGiven = Boolean(given);
            this.connection = new Connection(device);
            return undefined;
        } catch (error) {
            return messageOf(error);
        }
    }

    /** After an error of the device. The shared one is replaced if it was lost. */
    async reconnect() {
        const { device: former, loss } = /** @type {Connection} */ (this.connection);
        const device = loss && !this.#isDeviceGiven ? await env.webgpu.device : former;
        this.close();
        this.connection = new Connection(device);
    }

    /** For web_run_options(). @param {Scratch} scratch @returns {CallOptions} */
    callOptions(scratch) {
        return {
            backends: scratch.text(this.#backends.join()),
            noFallback: Boolean(this.#options.noFallback),
            device: this.connection?.handle,
        };
    }

    close() {
        this.connection?.close();
    }
}
