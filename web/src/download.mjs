// Getting a file's contents from a URL.
/** @import { LoadOptions } from "./graphexec.mjs" */
import { GraphexecError, messageOf } from "./errors.mjs";

/** Object stores forbid a name that they lack. */
const ABSENT_STATUSES = [403, 404, 410];

/** Bytes in pieces, since a file may be larger than any one array. */
export class Pieces {
    /** @type {Uint8Array[]} */
    #pieces = [];
    /** @type {number[]} */
    #starts = [];
    size = 0;

    /** @param {Uint8Array} piece */
    add(piece) {
        this.#pieces.push(piece);
        this.#starts.push(this.size);
        this.size += piece.length;
        return this;
    }

    /** Fills `target` with the bytes from `offset` on. @param {number} offset @param {Uint8Array} target */
    read(offset, target) {
        let index = 0;
        for (let step = 2 ** 30; step >= 1; step /= 2) {
            if (this.#starts[index + step] <= offset) index += step;
        }
        for (let done = 0; done < target.length; index++) {
            const piece = this.#pieces[index];
            if (!piece)
                throw new Error("its bytes are gone; their buffer may have been transferred");
            const start = offset + done - this.#starts[index];
            const part = piece.subarray(start, start + target.length - done);
            target.set(part, done);
            done += part.length;
        }
    }

    whole() {
        const bytes = new Uint8Array(this.size);
        this.read(0, bytes);
        return bytes;
    }
}

/** A file that the server says it does not have. */
export class AbsentFile extends GraphexecError {
    /** @param {URL} url @param {string} why */
    constructor(url, why) {
        super("IO_ERROR", `cannot fetch ${nameOf(url)}: ${why}`);
    }
}

/** For messages: a query may hold a token, and a data URL is the whole file. @param {URL} url */
export function nameOf(url) {
    return url.href.split(/[?#]/)[0].slice(0, 300);
}

/** As `fetch` would take it. Outside a browser, relative to the working folder. @param {string | URL} place */
export function resolve(place) {
    const base = globalThis.document?.baseURI ?? globalThis.location?.href;
    return new URL(place, base ?? `file://${globalThis.process?.cwd()}/`);
}

/** Node's `fetch` has no files. @param {URL} url */
async function open(url, /** @type {AbortSignal | undefined} */ signal) {
    const files = url.protocol === "file:" && globalThis.process?.getBuiltinModule?.("node:fs");
    if (!files) return fetch(url, { signal });
    if (!files.existsSync(url)) throw new AbsentFile(url, "there is no such file");
    return new Response(await files.openAsBlob(url));
}

/**
 * Servers of one-page sites send that for any name that they lack.
 * @param {Response} response @param {Uint8Array} start
 */
function isPage(response, start) {
    const isHtml = response.headers.get("content-type")?.startsWith("text/html");
    return isHtml && /^\s*</.test(new TextDecoder().decode(start.subarray(0, 100)));
}

/** @param {URL} url @param {LoadOptions} options */
async function receive(url, { onProgress, signal }) {
    const response = await open(url, signal);
    if (!response.ok) {
        await response.body?.cancel();
        const why = `the server said ${response.status}`;
        throw ABSENT_STATUSES.includes(response.status) ? new AbsentFile(url, why) : new Error(why);
    }
    const length = Number(response.headers.get("content-length"));
    const file = new Pieces();
    const reader = response.body?.getReader();
    for (let next = await reader?.read(); next?.value; next = await reader?.read()) {
        if (file.size === 0 && isPage(response, next.value)) {
            await reader?.cancel();
            throw new AbsentFile(url, "the server sent a web page");
        }
        file.add(next.value);
        // The length of a compressed response is not that of the file.
        const total =
            file.size <= length && !response.headers.has("content-encoding") ? length : undefined;
        if (file.size !== total) onProgress?.({ url: url.href, loaded: file.size, total });
    }
    onProgress?.({ url: url.href, loaded: file.size, total: file.size });
    return file;
}

/** @param {string | URL} place @param {LoadOptions} options */
export async function download(place, options) {
    const url = resolve(place);
    try {
        return await receive(url, options);
    } catch (cause) {
        options.signal?.throwIfAborted();
        if (cause instanceof AbsentFile) throw cause;
        throw new GraphexecError("IO_ERROR", `cannot fetch ${nameOf(url)}: ${messageOf(cause)}`, {
            cause,
        });
    }
}
