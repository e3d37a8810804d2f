// Decoder: a language model that streams tokens. It has a lane of its own, since its call stays
// suspended while the page handles a token, and the page may run sessions meanwhile.
/** @import * as api from "./graphexec.mjs" */
/** @import { CallOptions } from "./exchange.mjs" */
/** @import { Scratch } from "./heap.mjs" */
import { resolve } from "./download.mjs";
import { Folder } from "./files.mjs";
import { Providers } from "./providers.mjs";
import { getRuntime, Lane } from "./runtime.mjs";
import { CAN_SUSPEND } from "./system.mjs";

const SIZES = ["batch", "context", "chunk"];
const COUNTS = ["maxTokens", "topK", "noRepeatNgramSize", "minLength"];
const REALS = ["temperature", "topP", "minP", "repetitionPenalty"];
const SETTINGS = [...COUNTS, ...REALS, "seed", "suppressTokens", "ignoreEnd", "logits", "signal"];

/** Of the library's sizes, which have 32 bits. @param {string} name @param {unknown} value */
function count(name, value) {
    if (Number.isInteger(value) && Number(value) >= 0 && Number(value) < 2 ** 31)
        return Number(value);
    throw new RangeError(`${name} must be a whole number from 0 to 2^31 - 1, not ${value}`);
}

/** @param {Record<string, any>} given @param {string[]} names */
function countsOf(given, names) {
    const present = names.filter((name) => given[name] !== undefined);
    return Object.fromEntries(present.map((name) => [name, count(name, given[name])]));
}

/** @param {api.Decoder.TokenIds} tokens */
function idsOf(tokens) {
    if (typeof tokens !== "object") throw new TypeError("tokens must be an array of ids");
    return BigInt64Array.from(tokens, BigInt);
}

/** @param {Scratch} scratch @param {api.Decoder.Settings & Record<string, any>} settings @returns {CallOptions} */
function generationOptions(scratch, settings) {
    const unknown = Object.keys(settings).find((name) => !SETTINGS.includes(name));
    if (unknown) throw new TypeError(`'${unknown}' is no setting; they are ${SETTINGS.join(", ")}`);
    const { seed, suppressTokens } = settings;
    return {
        ...countsOf(settings, COUNTS),
        ...Object.fromEntries(
            REALS.map((name) => [
                name,
                settings[name] === undefined ? undefined : Number(settings[name]),
            ]),
        ),
        seed: seed === undefined ? undefined : BigInt(seed),
        suppressTokens: suppressTokens && scratch.copy(idsOf(suppressTokens)),
        suppressedCount: suppressTokens?.length,
        ignoreEnd: Boolean(settings.ignoreEnd),
        logits: Boolean(settings.logits),
    };
}

/**
 * Where a model's URL lies in its folder. Hugging Face keeps models in onnx/, below their
 * configuration.
 * @param {URL} given
 */
function locate(given) {
    const url = new URL(given);
    const isFile = url.pathname.endsWith(".onnx");
    if (!isFile && !url.pathname.endsWith("/")) url.pathname += "/";
    const path = url.pathname.match(/\/((?:onnx\/)?[^/]*)$/)?.[1] ?? "";
    return {
        base: new URL(path.startsWith("onnx/") ? ".." : ".", url),
        path: decodeURIComponent(path),
        file: isFile ? url : undefined,
    };
}

/** Hands tokens from the library's callback to the page's loop. */
class Stream {
    /** @type {api.Decoder.Token[]} */
    tokens = [];
    isOver = false;
    isStopped = false;
    wakeReader = () => {};
    wakeWriter = () => {};

    /** Without JSPI the library cannot wait, and tokens pile up. @param {api.Decoder.Token} token */
    write(token) {
        this.tokens.push(token);
        this.wakeReader();
        if (!CAN_SUSPEND || this.isStopped) return !this.isStopped;
        return new Promise((resolve) => {
            this.wakeWriter = () => resolve(!this.isStopped);
        });
    }

    /** Gives undefined at the end. */
    async read() {
        while (this.tokens.length === 0 && !this.isOver) {
            await new Promise((resolve) => {
                this.wakeReader = () => resolve(undefined);
                this.wakeWriter();
            });
        }
        return this.tokens.shift();
    }

    stop() {
        this.isStopped = true;
        this.wakeWriter();
    }

    end() {
        this.isOver = true;
        this.wakeReader();
    }
}

/** @implements {api.Decoder} */
export class DecoderImpl {
    #lane;
    #folder;
    #providers;
    #decoder = 0;
    #isReleased = false;
    /** @type {Stream | undefined} */
    #stream;
    /** @type {api.Backend[]} */
    backends = [];

    /** @param {Lane} lane @param {Folder} folder @param {Providers} providers */
    constructor(lane, folder, providers) {
        this.#lane = lane;
        this.#folder = folder;
        this.#providers = providers;
    }

    /** @param {string | URL | Record<string, api.FileSource>} model @param {api.Decoder.Options} [options] */
    static async create(model, options = {}) {
        const isUrl = typeof model === "string" || model instanceof URL;
        const place = isUrl ? locate(resolve(model)) : undefined;
        const files = isUrl ? (place?.file ? { [place.path]: place.file } : {}) : model;
        const providers = new Providers(options, [...SIZES, "kvCache", "ignoreSettings"]);
        const decoder = new DecoderImpl(
            new Lane(await getRuntime()),
            new Folder(place?.base, options),
            providers,
        );
        try {
            await providers.choose(options.executionProviders);
            await Promise.all(
                Object.entries(files).map(([path, file]) => decoder.#folder.add(path, file)),
            );
            await decoder.#open(place?.path.replace(/\/$/, "") ?? "", options);
            return decoder;
        } catch (error) {
            await decoder.release();
            throw error;
        }
    }

    get notices() {
        return this.#providers.notices;
    }

    get device() {
        return this.#providers.connection?.device;
    }

    /** @param {string} path @param {api.Decoder.Options} given */
    async #open(path, given) {
        const lane = this.#lane;
        const attempt = (/** @type {Scratch} */ scratch) => {
            const options = {
                ...this.#providers.callOptions(scratch),
                ...countsOf(given, SIZES),
                kvCache: given.kvCache && scratch.text(given.kvCache),
                ignoreSettings: Boolean(given.ignoreSettings),
            };
            return lane.make("openDecoder", [scratch.text(`${this.#folder.root}/${path || "."}`)], {
                options,
            });
        };
        this.#decoder = await this.#folder.load(
            () => lane.withScratch(attempt),
            (decoder) => lane.destroy("gx_decoder_close", decoder),
        );
        const { exchange, exports } = lane.runtime;
        this.backends = exchange.report(() => exports.describeDecoder(this.#decoder));
    }

    /** @template T @param {(scratch: Scratch) => Promise<T>} work */
    async #queue(work) {
        if (this.#isReleased) throw new Error("the decoder has been released");
        if (this.#stream) throw new Error("the decoder is generating; leave that loop first");
        if (this.#lane.runtime.failure) throw this.#lane.runtime.failure;
        try {
            return await this.#lane.queue(() => this.#lane.withScratch(work));
        } catch (error) {
            throw this.#folder.explain(error);
        }
    }

    /** @param {api.Decoder.TokenIds} tokens */
    async append(tokens, sequence = 0) {
        const ids = idsOf(tokens);
        await this.#queue((scratch) =>
            this.#lane.call("gx_decoder_append", [
                this.#decoder,
                count("sequence", sequence),
                scratch.copy(ids),
                ids.length,
            ]),
        );
    }

    /** @param {number} length */
    rewind(length, sequence = 0) {
        return this.#queue(() =>
            this.#lane.call("gx_decoder_rewind", [
                this.#decoder,
                count("sequence", sequence),
                count("length", length),
            ]),
        );
    }

    tokens(sequence = 0) {
        return this.#queue(async (scratch) => {
            const { exports, heap } = this.#lane.runtime;
            const length = scratch.allocate(4);
            const ids = exports.gx_decoder_tokens(
                this.#decoder,
                count("sequence", sequence),
                length,
            );
            if (!ids) throw new RangeError(`the decoder has no sequence ${sequence}`);
            return Array.from(heap.integers(ids, heap.words(length, 1)[0]), Number);
        });
    }

    /** @param {api.Decoder.Settings} settings */
    async *generate(settings = {}) {
        if (settings.maxTokens === 0) return;
        const stream = new Stream();
        const { heap } = this.#lane.runtime;
        /** @param {number[]} token */
        const deliver = (...[sequence, id, isEnd, row, size]) => {
            const logits = row
                ? { logits: new Float32Array(heap.bytes(row, 4 * size).slice().buffer) }
                : {};
            return stream.write({ sequence, id, isEnd: isEnd !== 0, ...logits });
        };
        const isCancelled = () => Boolean(settings.signal?.aborted);
        const finished = this.#queue((scratch) => {
            const options = generationOptions(scratch, settings);
            return this.#lane.call("generate", [this.#decoder], { options, deliver, isCancelled });
        }).finally(() => stream.end());
        finished.catch(() => {}); // it is awaited only once the tokens are taken
        this.#stream ??= stream;
        try {
            for (let token = await stream.read(); token; token = await stream.read()) yield token;
        } finally {
            stream.stop();
            await finished.finally(() => {
                if (this.#stream === stream) this.#stream = undefined;
            });
        }
    }

    /** A generation that is under way is stopped. */
    release() {
        this.#isReleased = true;
        this.#stream?.stop();
        return this.#lane.queue(async () => {
            await this.#lane.destroy("gx_decoder_close", this.#decoder);
            this.#decoder = 0;
            this.#providers.close();
            this.#folder.close();
            this.#lane.close();
        });
    }
}
