/** graphexec for browsers. Names and behaviour are those of onnxruntime-web unless said. */

declare global {
    // These merge with @webgpu/types, or with TypeScript's own, where a project has them.
    interface GPUDevice {}
    interface GPUBuffer {}
}

/** The engine's Float16Array, if the project's TypeScript library has one. */
type HalfArray = typeof globalThis extends { Float16Array: { prototype: infer T } } ? T : never;

export declare namespace Tensor {
    /** The array that holds each element type. Types under 8 bits are packed, lowest bits first. */
    interface DataTypeMap {
        float32: Float32Array;
        uint8: Uint8Array;
        int8: Int8Array;
        uint16: Uint16Array;
        int16: Int16Array;
        int32: Int32Array;
        int64: BigInt64Array;
        string: string[];
        bool: Uint8Array;
        float16: Uint16Array | HalfArray;
        float64: Float64Array;
        uint32: Uint32Array;
        uint64: BigUint64Array;
        complex64: Float32Array;
        complex128: Float64Array;
        bfloat16: Uint16Array;
        float8e4m3fn: Uint8Array;
        float8e4m3fnuz: Uint8Array;
        float8e5m2: Uint8Array;
        float8e5m2fnuz: Uint8Array;
        uint4: Uint8Array;
        int4: Int8Array;
        float4e2m1: Uint8Array;
        float8e8m0: Uint8Array;
        uint2: Uint8Array;
        int2: Int8Array;
        float6e2m3: Uint8Array;
        float6e3m2: Uint8Array;
    }
    type Type = keyof DataTypeMap;
    type DataType = DataTypeMap[Type];
    type DataLocation = "none" | "cpu" | "gpu-buffer";
    type Elements = readonly number[] | readonly bigint[] | readonly boolean[] | readonly string[];

    interface GpuBufferOptions<T extends Type = Type> {
        /** "float32" if left out. */
        dataType?: T;
        dims: readonly number[];
        /** What `getData` calls. */
        download?(): Promise<DataTypeMap[T]>;
        /** What `dispose` calls. */
        dispose?(): void;
    }
}

export interface TypedTensor<T extends Tensor.Type> {
    readonly type: T;
    readonly dims: readonly number[];
    readonly size: number;
    readonly location: Tensor.DataLocation;
    /** Throws unless `location` is "cpu". */
    readonly data: Tensor.DataTypeMap[T];
    /** Throws unless the tensor has a buffer. */
    readonly gpuBuffer: GPUBuffer;
    /** Downloads the data if it is on the GPU. With `releaseData`, the buffer is then disposed of. */
    getData(releaseData?: boolean): Promise<Tensor.DataTypeMap[T]>;
    /** The same data with other dimensions. */
    reshape(dims: readonly number[]): TypedTensor<T>;
    dispose(): void;
}

export interface Tensor extends TypedTensor<Tensor.Type> {}

export interface TensorConstructor {
    new <T extends Tensor.Type>(
        type: T,
        data: Tensor.DataTypeMap[T] | Uint8ClampedArray | Tensor.Elements,
        dims?: readonly number[],
    ): TypedTensor<T>;
    new (
        data: Tensor.DataType | Uint8ClampedArray | readonly boolean[] | readonly string[],
        dims?: readonly number[],
    ): Tensor;
    /** The buffer needs the usages STORAGE and COPY_SRC, and must be of the session's device. */
    fromGpuBuffer<T extends Tensor.Type = "float32">(
        buffer: GPUBuffer,
        options: Tensor.GpuBufferOptions<T>,
    ): TypedTensor<T>;
}

export declare const Tensor: TensorConstructor;

/** Beyond ONNX Runtime: an array is a sequence, a Map a map, and null an empty optional. */
export type Value = Tensor | null | readonly Value[] | Map<string | bigint, unknown>;

/** A URL, or the contents. A Blob is read a piece at a time, when a piece is needed. */
export type FileSource = string | URL | Blob | ArrayBufferLike | Uint8Array;

export interface Progress {
    url: string;
    loaded: number;
    /** Undefined until the end if the server does not say. */
    total: number | undefined;
}

export interface LoadOptions {
    /** By preference. Left out: WebGPU if there is a real GPU, and else the CPU. */
    executionProviders?: readonly InferenceSession.ExecutionProviderConfig[];
    /** Refuse a node that would leave the first provider, and a first provider that is absent. */
    noFallback?: boolean;
    /** Called as each file is downloaded. */
    onProgress?(progress: Progress): void;
    /** Cancels the downloads. */
    signal?: AbortSignal;
    /** Above 2, notices are not printed. */
    logSeverityLevel?: 0 | 1 | 2 | 3 | 4;
}

export type Backend = "webgpu" | "cpu" | "cpu_ref";

/** Where something runs. */
export interface Placed {
    /** By preference. The last is the oracle, "cpu_ref". */
    readonly backends: readonly Backend[];
    /** What was asked for and is not so, such as WebGPU in a browser that has none. */
    readonly notices: readonly string[];
    /** The device of the backend "webgpu". */
    readonly device: GPUDevice | undefined;
}

export interface Plan {
    /** One for each node of the file, in its order. */
    nodes: {
        name: string;
        op: string;
        backend: Backend | "folded";
        isFallback: boolean;
        declines: { backend: string; reason: string }[];
    }[];
    launches: number;
    stages: number;
    fallbackCount: number;
    weightBytes: number;
    workingBytes: number;
}

export interface Finding {
    name: string;
    op: string;
    backend: string;
    reason: string;
    error: number;
    /** The nodes that were computed with it. */
    fused: string[];
}

export interface Check {
    /** The first node that disagrees with the oracle; null when all is well. */
    firstDivergence: Finding | null;
    firstNonFinite: Finding | null;
    valuesCompared: number;
    valuesRandom: number;
    worstError: number;
    outputError: number;
}

export declare namespace InferenceSession {
    type FeedsType = { readonly [name: string]: Value };
    /** Names, or for each name a tensor to fill or null. */
    type FetchesType = readonly string[] | { readonly [name: string]: Tensor | null };
    /** An output that is no tensor is another `Value`. */
    type ReturnType = { [name: string]: Tensor };
    type OnnxValueMapType = ReturnType;
    type OutputLocation = "cpu" | "cpu-pinned" | "gpu-buffer";

    /** "webgpu", "wasm" or "cpu", or "cpu_ref" for the oracle alone. Others are passed over. */
    type ExecutionProviderConfig =
        | string
        | { readonly name: string; readonly device?: GPUDevice; readonly [more: string]: unknown };

    interface SessionOptions extends LoadOptions {
        /** Files that are not listed are looked for beside the model's URL. */
        externalData?: readonly (string | { path: string; data: FileSource })[];
        preferredOutputLocation?: OutputLocation | { readonly [name: string]: OutputLocation };

        // These tune ONNX Runtime, and change nothing here.
        graphOptimizationLevel?: string;
        freeDimensionOverrides?: { readonly [name: string]: number };
        enableGraphCapture?: boolean;
        enableCpuMemArena?: boolean;
        enableMemPattern?: boolean;
        executionMode?: "sequential" | "parallel";
        intraOpNumThreads?: number;
        interOpNumThreads?: number;
        logId?: string;
        logVerbosityLevel?: number;

        // Each of these gives a notice.
        enableProfiling?: boolean;
        optimizedModelFilePath?: string;
        extra?: Record<string, unknown>;
    }

    interface RunOptions {
        /** Cancels the run. */
        signal?: AbortSignal;
        /** Cancels the run, once it is true. */
        terminate?: boolean;
        logSeverityLevel?: 0 | 1 | 2 | 3 | 4;
        logVerbosityLevel?: number;
        tag?: string;
    }

    type ValueMetadata =
        | { readonly name: string; readonly isTensor: false }
        | {
              readonly name: string;
              readonly isTensor: true;
              readonly type: Tensor.Type;
              /** A string is the name of an open size. */
              readonly shape: readonly (number | string)[];
          };
}

export interface InferenceSession extends Placed {
    readonly inputNames: readonly string[];
    readonly outputNames: readonly string[];
    readonly inputMetadata: readonly InferenceSession.ValueMetadata[];
    readonly outputMetadata: readonly InferenceSession.ValueMetadata[];
    /** Runs take turns. Data on the CPU is copied before this returns its promise. */
    run(
        feeds: InferenceSession.FeedsType,
        options?: InferenceSession.RunOptions,
    ): Promise<InferenceSession.ReturnType>;
    run(
        feeds: InferenceSession.FeedsType,
        fetches: InferenceSession.FetchesType,
        options?: InferenceSession.RunOptions,
    ): Promise<InferenceSession.ReturnType>;
    /** Compiles for these inputs, and says where each node runs and why. */
    plan(feeds: InferenceSession.FeedsType): Promise<Plan>;
    /** Runs on these inputs, which must be on the CPU, and compares each kernel with the oracle. */
    check(feeds: InferenceSession.FeedsType): Promise<Check>;
    release(): Promise<void>;
}

export interface InferenceSessionFactory {
    create(model: FileSource, options?: InferenceSession.SessionOptions): Promise<InferenceSession>;
    create(
        buffer: ArrayBufferLike,
        byteOffset: number,
        byteLength?: number,
        options?: InferenceSession.SessionOptions,
    ): Promise<InferenceSession>;
}

export declare const InferenceSession: InferenceSessionFactory;

export declare namespace Decoder {
    type TokenIds = ArrayLike<number | bigint>;

    interface Options extends LoadOptions {
        /** The number of sequences; 1 if left out. */
        batch?: number;
        /** The most tokens in a sequence; if left out, what the model's configuration says. */
        context?: number;
        /** The most prompt tokens of a sequence in one run; 512 if left out. */
        chunk?: number;
        kvCache?: "contiguous" | "paged" | "tiered" | "tiered-int8" | "tiered-int4" | "basis";
        /** As if the folder said nothing about how to generate. */
        ignoreSettings?: boolean;
    }

    /** A setting that is left out comes from the model's folder. */
    interface Settings {
        maxTokens?: number;
        /** 0 always takes the likeliest token. */
        temperature?: number;
        topK?: number;
        topP?: number;
        minP?: number;
        seed?: number | bigint;
        repetitionPenalty?: number;
        noRepeatNgramSize?: number;
        minLength?: number;
        suppressTokens?: TokenIds;
        ignoreEnd?: boolean;
        /** Give each token the logits that it was chosen from. */
        logits?: boolean;
        signal?: AbortSignal;
    }

    interface Token {
        sequence: number;
        id: number;
        isEnd: boolean;
        logits?: Float32Array;
    }
}

/** A language model, its KV cache, and sequences of token ids. */
export interface Decoder extends Placed {
    append(tokens: Decoder.TokenIds, sequence?: number): Promise<void>;
    /** Keeps only the first `length` tokens. */
    rewind(length: number, sequence?: number): Promise<void>;
    tokens(sequence?: number): Promise<number[]>;
    /** Continues every sequence, as far as its tokens are taken. */
    generate(settings?: Decoder.Settings): AsyncGenerator<Decoder.Token, void, undefined>;
    release(): Promise<void>;
}

export interface DecoderFactory {
    /** From the URL of an ONNX file or of its folder, or from the folder's files by their names. */
    create(
        model: string | URL | { readonly [path: string]: FileSource },
        options?: Decoder.Options,
    ): Promise<Decoder>;
}

export declare const Decoder: DecoderFactory;

/** What a call into the library rejects with. */
export declare class GraphexecError extends Error {
    constructor(code: string, message: string, options?: { cause?: unknown });
    /** The name of a gx_status without its prefix, such as "INVALID_MODEL" or "DEVICE_LOST". */
    readonly code: string;
}

export interface Env {
    /** At "error" or "fatal", notices are not printed. */
    logLevel?: "verbose" | "info" | "warning" | "error" | "fatal";
    debug?: boolean;
    readonly wasm: {
        /** The folder that holds graphexec.wasm, or its URL. Left out: beside this module. */
        wasmPaths?: string | { wasm?: string | URL };
        wasmBinary?: ArrayBufferLike | Uint8Array;
        // These tune ONNX Runtime, and change nothing here.
        numThreads?: number;
        simd?: boolean | string;
        proxy?: boolean;
    };
    readonly webgpu: {
        powerPreference?: "low-power" | "high-performance";
        forceFallbackAdapter?: boolean;
        /** The device of sessions that name none. Reading it asks for one, unless it was set. */
        get device(): Promise<GPUDevice>;
        set device(device: GPUDevice | Promise<GPUDevice>);
    };
}

export declare const env: Env;

/** What the library holds now. WebAssembly's memory is reused, but never shrinks. */
export declare function memoryUsage(): {
    wasmBytes: number;
    gpuBytes: number;
    gpuObjects: number;
    files: number;
};

declare const all: {
    InferenceSession: InferenceSessionFactory;
    Decoder: DecoderFactory;
    Tensor: TensorConstructor;
    GraphexecError: typeof GraphexecError;
    env: Env;
    memoryUsage: typeof memoryUsage;
};
export default all;
