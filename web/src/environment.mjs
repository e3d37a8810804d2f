// Settings for the whole page, and the device that sessions share.
/** @import { Env } from "./graphexec.mjs" */
import { GraphexecError, messageOf } from "./errors.mjs";

/** Kernels are chosen by these, so a device of our own gets all that its adapter has. */
const LIMITS = [
    "maxBufferSize",
    "maxComputeInvocationsPerWorkgroup",
    "maxComputeWorkgroupSizeX",
    "maxComputeWorkgroupStorageSize",
    "maxStorageBufferBindingSize",
    "maxStorageBuffersPerShaderStage",
];

/** @type {Promise<GPUDevice> | undefined} */
let shared;
let isThePagesOwn = false;

/** @param {string} why */
function unavailable(why) {
    return new GraphexecError("UNAVAILABLE", why);
}

async function requestDevice() {
    const gpu = globalThis.navigator?.gpu;
    if (globalThis.isSecureContext === false) throw unavailable("it needs HTTPS or localhost");
    if (!gpu) throw unavailable("this browser does not have it");
    const { powerPreference = "high-performance", forceFallbackAdapter } = env.webgpu;
    const adapter = await gpu.requestAdapter({ powerPreference, forceFallbackAdapter });
    if (!adapter) throw unavailable("the browser gave no adapter");
    const requiredLimits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
    const requiredFeatures = adapter.features.has("shader-f16") ? ["shader-f16"] : [];
    const wanted = { label: "graphexec", requiredLimits, requiredFeatures };
    return adapter.requestDevice(wanted).catch((cause) => {
        throw unavailable(`the adapter gave no device: ${messageOf(cause)}`);
    });
}

/** One that is lost, or could not be had, is asked for again the next time. */
function sharedDevice() {
    if (shared) return shared;
    const requested = requestDevice();
    const forget = () => {
        if (shared === requested) shared = undefined;
    };
    requested.then((device) => device.lost).then(forget, forget);
    shared = requested;
    return requested;
}

/** Whether `env.webgpu.device` was set, so that a software adapter is meant too. */
export function hasThePagesDevice() {
    return isThePagesOwn;
}

/** @type {Env} */
export const env = {
    logLevel: "warning",
    wasm: {},
    webgpu: {
        /** @returns {Promise<GPUDevice>} */
        get device() {
            return sharedDevice();
        },
        /** @param {GPUDevice | Promise<GPUDevice>} device */
        set device(device) {
            shared = device && Promise.resolve(device);
            isThePagesOwn = Boolean(device);
        },
    },
};
