// The package's entry. graphexec.d.mts describes it, and the types here hold the two together.
/** @import * as api from "./graphexec.mjs" */
import { DecoderImpl } from "./decoder.mjs";
import { env } from "./environment.mjs";
import { GraphexecError } from "./errors.mjs";
import { countLentFiles } from "./files.mjs";
import { runtimeIfStarted } from "./runtime.mjs";
import { Session } from "./session.mjs";
import { TensorImpl } from "./tensor.mjs";
import { countGpuObjects } from "./webgpu.mjs";

export { env, GraphexecError };

/** @type {api.InferenceSessionFactory} */
export const InferenceSession = Session;

/** @type {api.DecoderFactory} */
export const Decoder = DecoderImpl;

export const Tensor = /** @type {api.TensorConstructor} */ (TensorImpl);

/** @type {typeof api.memoryUsage} */
export function memoryUsage() {
    return {
        wasmBytes: runtimeIfStarted()?.heap.buffer.byteLength ?? 0,
        ...countGpuObjects(),
        files: countLentFiles(),
    };
}

/** @type {typeof api.default} */
export default { InferenceSession, Decoder, Tensor, GraphexecError, env, memoryUsage };
