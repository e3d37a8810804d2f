// What the C library asks of its system: a clock, entropy, and an environment, which is empty.
/** @import { Runtime } from "./runtime.mjs" */

/** Whether this engine has JSPI, without which no call into the library can wait. */
export const CAN_SUSPEND = typeof WebAssembly.Suspending === "function";

const SUCCESS = 0; // values of errno in WASI
const BAD_FILE = 8;

/** @param {Runtime} runtime */
export function systemImports(runtime) {
    return {
        env: { emscripten_notify_memory_growth() {} },
        wasi_snapshot_preview1: {
            /** @param {number} _clock @param {bigint} _precision @param {number} out */
            clock_time_get(_clock, _precision, out) {
                runtime.heap.integers(out, 1)[0] = BigInt(Math.round(performance.now() * 1e6));
                return SUCCESS;
            },
            /** @param {number} address @param {number} size */
            random_get(address, size) {
                crypto.getRandomValues(runtime.heap.bytes(address, size));
                return SUCCESS;
            },
            /** @param {number} count @param {number} size */
            environ_sizes_get(count, size) {
                runtime.heap.words(count, 1)[0] = 0;
                runtime.heap.words(size, 1)[0] = 0;
                return SUCCESS;
            },
            environ_get: () => SUCCESS,
            // json-c's unused logging brings these in.
            fd_close: () => BAD_FILE,
            fd_seek: () => BAD_FILE,
            fd_write: () => BAD_FILE,
        },
    };
}
