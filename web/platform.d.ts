// What web/src uses of WebGPU, JSPI and Node, which TypeScript's own libraries lack.

interface GPUBuffer {
    readonly label: string;
    readonly size: number;
    readonly usage: number;
    readonly mapState: "unmapped" | "pending" | "mapped";
    mapAsync(mode: number, offset?: number, size?: number): Promise<void>;
    getMappedRange(offset?: number, size?: number): ArrayBuffer;
    unmap(): void;
    destroy(): void;
}

interface GPUComputePassEncoder {
    setPipeline(pipeline: object): void;
    setBindGroup(index: number, group: object): void;
    dispatchWorkgroups(x: number, y: number, z: number): void;
    end(): void;
}

interface GPUCommandEncoder {
    beginComputePass(): GPUComputePassEncoder;
    copyBufferToBuffer(
        from: GPUBuffer,
        start: number,
        to: GPUBuffer,
        at: number,
        size: number,
    ): void;
    finish(): object;
}

interface GPUShaderModule {
    getCompilationInfo(): Promise<{ messages: { type: string; message: string }[] }>;
}

interface GPUDevice {
    readonly adapterInfo?: { vendor: string; architecture: string; isFallbackAdapter?: boolean };
    readonly features: ReadonlySet<string>;
    readonly limits: Record<string, number>;
    readonly lost: Promise<{ reason: string; message: string }>;
    readonly queue: {
        submit(commands: object[]): void;
        writeBuffer(buffer: GPUBuffer, offset: number, data: ArrayBufferView): void;
        onSubmittedWorkDone(): Promise<void>;
    };
    pushErrorScope(filter: "validation" | "out-of-memory"): void;
    popErrorScope(): Promise<{ message: string } | null>;
    createBuffer(descriptor: { label?: string; size: number; usage: number }): GPUBuffer;
    createBindGroupLayout(descriptor: { entries: object[] }): object;
    createBindGroup(descriptor: { layout: object; entries: object[] }): object;
    createPipelineLayout(descriptor: { bindGroupLayouts: object[] }): object;
    createShaderModule(descriptor: { code: string }): GPUShaderModule;
    createComputePipelineAsync(descriptor: { layout: object; compute: object }): Promise<object>;
    createCommandEncoder(): GPUCommandEncoder;
}

interface GPUAdapter {
    readonly features: ReadonlySet<string>;
    readonly limits: Record<string, number>;
    requestDevice(descriptor: {
        label: string;
        requiredFeatures: string[];
        requiredLimits: object;
    }): Promise<GPUDevice>;
}

interface Navigator {
    readonly gpu?: { requestAdapter(options: object): Promise<GPUAdapter | null> };
}

declare namespace WebAssembly {
    const Suspending: new (suspending: () => Promise<unknown>) => () => unknown;
    function promising(exported: unknown): (...parameters: unknown[]) => Promise<number>;
}

declare var process:
    | {
          cwd(): string;
          getBuiltinModule?(name: "node:fs"): {
              existsSync(url: URL): boolean;
              openAsBlob(url: URL): Promise<Blob>;
          };
      }
    | undefined;
