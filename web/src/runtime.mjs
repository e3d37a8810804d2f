// The one instance of the WebAssembly, and calls into it.
//
// A call that has to wait is suspended by JSPI, and the page goes on. The calls of a lane take
// turns. Each lane has a stack of its own, so those of different lanes may overlap.
/** @import { CallOptions } from "./exchange.mjs" */
import { download } from "./download.mjs";
import { env } from "./environment.mjs";
import { GraphexecError, messageOf } from "./errors.mjs";
import { Exchange } from "./exchange.mjs";
import { fileImports } from "./files.mjs";
import { Heap, Scratch } from "./heap.mjs";
import { CAN_SUSPEND, systemImports } from "./system.mjs";
import { webgpuImports } from "./webgpu.mjs";

const STACK_BYTES = 8 << 20;
const ERROR_BYTES = 1024; // of a gx_error, whose message follows its status
const PENDING = -1; // as in base/os/browser/page.c
const LONGEST_TURN_MS = 30; // of work on the CPU, before the page gets one

/**
 * @typedef {object} Hooks
 * @property {CallOptions} [options]
 * @property {() => boolean} [isCancelled]
 * @property {(...token: number[]) => boolean | Promise<boolean>} [deliver]
 */

/** Timers are slowed down in a hidden tab, and messages are not. */
function nextTask() {
    return new Promise((resolve) => {
        const { port1, port2 } = new MessageChannel();
        port1.onmessage = () => resolve(port1.close());
        port2.postMessage(null);
    });
}

export class Runtime {
    /** @type {Record<string, any>} Called directly, they must not wait. */
    exports = {};
    heap = new Heap({});
    exchange = new Exchange();
    /** @type {GraphexecError | undefined} After a trap, nothing in the memory can be trusted. */
    failure;
    /** @type {Map<number, Hooks>} Of each lane's call, by the lane's stack. */
    #hooks = new Map();
    /** @type {Promise<number | boolean> | undefined} */
    #awaited;
    #ownStack = 0; // for direct calls
    #turnStart = 0;
    /** @type {Map<string, (...numbers: unknown[]) => Promise<number>>} */
    #suspendable = new Map();
    /** @type {Lane | undefined} */
    #sessions;

    static async start() {
        const runtime = new Runtime();
        const { instance } = await WebAssembly.instantiate(await loadBinary(), runtime.#imports());
        runtime.exports = instance.exports;
        runtime.heap = new Heap(instance.exports);
        runtime.exports._initialize();
        runtime.#ownStack = runtime.exports.emscripten_stack_get_current();
        return runtime;
    }

    /** The lane that all sessions share. */
    get sessions() {
        this.#sessions ??= new Lane(this);
        return this.#sessions;
    }

    /**
     * What an import returns for gx_page_await().
     * @param {number | boolean | Promise<number | boolean>} result which must not be rejected
     */
    later(result) {
        if (!(result instanceof Promise)) return result;
        this.#awaited = result;
        return PENDING;
    }

    async #suspend() {
        this.exports._emscripten_stack_restore(this.#ownStack);
        const result = await this.#awaited;
        this.#turnStart = performance.now();
        return result;
    }

    /** @param {number} lane */
    #pause(lane) {
        const isCancelled = this.#hooks.get(lane >>> 0)?.isCancelled ?? (() => false);
        const isDue = CAN_SUSPEND && performance.now() - this.#turnStart > LONGEST_TURN_MS;
        return this.later(isDue ? nextTask().then(isCancelled) : isCancelled());
    }

    #imports() {
        const suspend = () => this.#suspend();
        return {
            calls: {
                suspend: CAN_SUSPEND ? new WebAssembly.Suspending(suspend) : suspend,
                pause: (/** @type {number} */ lane) => this.#pause(lane),
                deliver: (/** @type {number[]} */ ...[lane, ...token]) =>
                    this.later(this.#hooks.get(lane >>> 0)?.deliver?.(...token) ?? false),
            },
            exchange: this.exchange.imports(() => this.heap),
            files: fileImports(this),
            webgpu: webgpuImports(this),
            ...systemImports(this),
        };
    }

    /** @param {string} name */
    #entry(name) {
        if (!CAN_SUSPEND) return this.exports[name];
        if (!this.#suspendable.has(name)) {
            this.#suspendable.set(name, WebAssembly.promising(this.exports[name]));
        }
        return this.#suspendable.get(name);
    }

    /**
     * @param {number} stack its top
     * @param {string} name @param {number[]} parameters @param {Hooks} hooks
     * @returns {Promise<number>}
     */
    async call(stack, name, parameters, hooks) {
        if (this.failure) throw this.failure;
        this.#hooks.set(stack, hooks);
        this.exchange.options = { ...hooks.options, lane: stack };
        this.#turnStart = performance.now();
        this.exports._emscripten_stack_restore(stack);
        try {
            return await this.#entry(name)(...parameters);
        } catch (cause) {
            const message = `graphexec has crashed (${messageOf(cause)}); create its sessions again`;
            this.failure = new GraphexecError("INTERNAL", message, { cause });
            throw this.failure;
        } finally {
            this.#hooks.delete(stack);
            this.exports._emscripten_stack_restore(this.#ownStack);
        }
    }
}

export class Lane {
    /** @type {Promise<unknown>} */
    #last = Promise.resolve();
    #memory;
    #stack;
    #error;

    /** @param {Runtime} runtime */
    constructor(runtime) {
        this.runtime = runtime;
        this.#memory = new Scratch(runtime.heap);
        this.#stack = this.#memory.allocate(STACK_BYTES + ERROR_BYTES) + STACK_BYTES;
        this.#error = this.#stack;
    }

    /**
     * Runs `work` once all that was queued before is done. Only such work may call the library.
     * @template T @param {() => Promise<T>} work
     */
    queue(work) {
        const result = this.#last.then(work);
        this.#last = result.then(
            () => {},
            () => {},
        );
        return result;
    }

    /**
     * For a function that gives a status. Its gx_error is added to the parameters.
     * @param {string} name @param {number[]} parameters @param {Hooks} [hooks]
     */
    async call(name, parameters, hooks = {}) {
        const status = await this.runtime.call(
            this.#stack,
            name,
            [...parameters, this.#error],
            hooks,
        );
        if (status) throw new GraphexecError(status, this.runtime.heap.text(this.#error + 4));
    }

    /**
     * The same, for a function whose last parameter but that is where it leaves an address.
     * @param {string} name @param {number[]} parameters @param {Hooks} [hooks]
     */
    make(name, parameters, hooks) {
        return this.withScratch(async (scratch) => {
            const out = scratch.allocate(4);
            await this.call(name, [...parameters, out], hooks);
            return this.runtime.heap.words(out, 1)[0];
        });
    }

    /** For a function that frees an object. @param {string} name @param {number} object */
    async destroy(name, object) {
        if (object && !this.runtime.failure)
            await this.runtime.call(this.#stack, name, [object], {});
    }

    /** @template T @param {(scratch: Scratch) => Promise<T>} work */
    async withScratch(work) {
        const scratch = new Scratch(this.runtime.heap);
        try {
            return await work(scratch);
        } finally {
            if (!this.runtime.failure) scratch.free();
        }
    }

    close() {
        if (!this.runtime.failure) this.#memory.free();
    }
}

/** @returns {Promise<any>} */
async function loadBinary() {
    const { wasmBinary, wasmPaths } = env.wasm;
    if (wasmBinary) return wasmBinary;
    const named = typeof wasmPaths === "string" ? `${wasmPaths}graphexec.wasm` : wasmPaths?.wasm;
    const file = await download(named ?? new URL("graphexec.wasm", import.meta.url), {});
    return file.whole();
}

/** @type {Promise<Runtime> | undefined} */
let starting;
/** @type {Runtime | undefined} */
let started;

export function runtimeIfStarted() {
    return started;
}

/** Starts anew after a crash, or after a start that failed. */
export function getRuntime() {
    if (started?.failure) starting = started = undefined;
    starting ??= Runtime.start().then(
        (runtime) => {
            started = runtime;
            return runtime;
        },
        (cause) => {
            starting = undefined;
            const message = `graphexec.wasm cannot be loaded: ${messageOf(cause)}`;
            throw new GraphexecError(
                "UNAVAILABLE",
                `${message}. env.wasm.wasmPaths says where it is`,
                { cause },
            );
        },
    );
    return starting;
}
