// The library's statuses as exceptions.

/** In the order of gx_status. */
const CODES = `OK INVALID_ARGUMENT INVALID_MODEL INVALID_INPUT UNSUPPORTED UNAVAILABLE IO_ERROR
    NO_MEMORY FAULT DEVICE_ERROR INTERNAL DEVICE_LOST CONTEXT_FULL CANCELLED POOL_EMPTY`.split(
    /\s+/,
);

export class GraphexecError extends Error {
    name = "GraphexecError";

    /**
     * @param {string | number} code its name, or a gx_status
     * @param {string} message
     * @param {ErrorOptions} [options]
     */
    constructor(code, message, options) {
        super(message, options);
        this.code = typeof code === "number" ? (CODES[code] ?? "INTERNAL") : code;
    }
}

/** @param {unknown} thrown */
export function messageOf(thrown) {
    return thrown instanceof Object && "message" in thrown ? `${thrown.message}` : `${thrown}`;
}
