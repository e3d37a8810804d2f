// The files that the library reads, which base/os/browser asks for by path.
//
// Only the library knows which files a model needs. So a load that meets one which is not here yet
// is given up, and is tried again once that has been downloaded.
/** @import { FileSource, LoadOptions } from "./graphexec.mjs" */
/** @import { Runtime } from "./runtime.mjs" */
import { AbsentFile, download, Pieces } from "./download.mjs";
import { GraphexecError, messageOf } from "./errors.mjs";
import { bytesOf } from "./heap.mjs";
import { CAN_SUSPEND } from "./system.mjs";

/** @type {Map<string, Folder>} */
const folders = new Map();
let foldersMade = 0;

/** Without empty steps, dots, or the steps that a step up undoes. @param {string} path */
function normalize(path) {
    const steps = [];
    for (const step of path.split("/")) {
        if (step === "..") steps.pop();
        else if (step !== "" && step !== ".") steps.push(step);
    }
    return steps.join("/");
}

/** @param {FileSource} source @param {LoadOptions} options @returns {Promise<Pieces | Blob>} */
async function contentsOf(source, options) {
    if (typeof source === "string" || source instanceof URL) return download(source, options);
    if (source instanceof Blob) {
        return CAN_SUSPEND ? source : new Pieces().add(bytesOf(await source.arrayBuffer()));
    }
    if (typeof source?.byteLength === "number") return new Pieces().add(bytesOf(source));
    throw new TypeError("a file must be a URL, a Blob, an ArrayBuffer or a Uint8Array");
}

/** The files of one model. */
export class Folder {
    /** @type {Map<string, Pieces | Blob | string>} A string says why the file is absent. */
    #files = new Map();
    /** @type {string | undefined} */
    #wanted;
    #base;
    #options;
    root = `/graphexec-files-${++foldersMade}`;

    /** @param {URL | undefined} base where other files may be @param {LoadOptions} options */
    constructor(base, options) {
        this.#base = base?.pathname.startsWith("/") ? base : undefined;
        this.#options = options;
        folders.set(this.root, this);
    }

    /** @param {string} path @param {FileSource} source */
    async add(path, source) {
        this.#files.set(normalize(path), await contentsOf(source, this.#options));
    }

    /** @param {string} path */
    remove(path) {
        this.#files.delete(normalize(path));
    }

    /** @param {string} path */
    find(path) {
        const found = this.#files.get(path);
        if (found === undefined && this.#base) this.#wanted ??= path;
        return found ?? "it was not given; list it in the option externalData";
    }

    /** Whether the path is a folder, as opposed to a file. @param {string} path */
    isFolder(path) {
        return !this.#files.has(path);
    }

    /** @param {string} path */
    async #fetch(path) {
        const url = new URL(path.split("/").map(encodeURIComponent).join("/"), this.#base);
        try {
            await this.add(path, url);
        } catch (error) {
            if (!(error instanceof AbsentFile)) throw error;
            this.#files.set(path, error.message);
        }
    }

    /**
     * @param {() => Promise<number>} attempt loads from this folder
     * @param {(made: number) => Promise<void>} discard
     */
    async load(attempt, discard) {
        for (;;) {
            this.#options.signal?.throwIfAborted();
            const [outcome] = await Promise.allSettled([attempt()]);
            const wanted = this.#wanted;
            this.#wanted = undefined;
            if (wanted === undefined) {
                if (outcome.status === "fulfilled") return outcome.value;
                throw this.explain(outcome.reason);
            }
            if (outcome.status === "fulfilled") await discard(outcome.value);
            await this.#fetch(wanted);
        }
    }

    /** Whether the attempt that is running will be given up. */
    get isWanting() {
        return this.#wanted !== undefined;
    }

    /** Takes the folder's own path out of an error. @param {unknown} error */
    explain(error) {
        if (!(error instanceof GraphexecError) || !error.message.includes(this.root)) return error;
        return new GraphexecError(error.code, error.message.replaceAll(`${this.root}/`, ""));
    }

    close() {
        folders.delete(this.root);
        this.#files.clear();
    }

    get fileCount() {
        return this.#files.size;
    }
}

export function countLentFiles() {
    return [...folders.values()].reduce((count, folder) => count + folder.fileCount, 0);
}

/** @param {Runtime} runtime */
export function fileImports(runtime) {
    /** @param {number} address */
    function split(address) {
        const [, root, ...steps] = runtime.heap.text(address).split("/");
        return { folder: folders.get(`/${root}`), path: normalize(steps.join("/")) };
    }

    /** An attempt that will be given up finds nothing more, and so ends soon. @param {number} address */
    function find(address) {
        const { folder, path } = split(address);
        return folder && !folder.isWanting ? folder.find(path) : "it is not here";
    }

    /** @param {Blob} blob @param {number} to */
    async function readBlob(blob, to) {
        const bytes = new Uint8Array(await blob.arrayBuffer());
        runtime.heap.bytes(to, bytes.length).set(bytes);
        return true;
    }

    /** @type {Record<string, (...numbers: number[]) => number | boolean>} */
    const imports = {
        exists(address) {
            if (!runtime.heap.text(address).endsWith("/."))
                return typeof find(address) !== "string";
            const { folder, path } = split(address);
            return folder?.isFolder(path) ?? false;
        },
        size(address, cause, room) {
            const file = find(address);
            if (typeof file !== "string") return file.size;
            runtime.heap.writeText(file, cause, room);
            return -1;
        },
        read(address, offset, size, to, cause, room) {
            /** @param {unknown} error */
            const fail = (error) => {
                runtime.heap.writeText(messageOf(error), cause, room);
                return false;
            };
            const { folder, path } = split(address);
            const file = folder?.find(path);
            if (file instanceof Blob) {
                return runtime.later(
                    readBlob(file.slice(offset, offset + (size >>> 0)), to).catch(fail),
                );
            }
            if (!(file instanceof Pieces)) return fail("it is not here");
            try {
                file.read(offset, runtime.heap.bytes(to, size));
                return true;
            } catch (error) {
                return fail(error);
            }
        },
    };
    return imports;
}
