// The example page: it reads a digit as it is drawn, and compares sentences by their embeddings.
import { InferenceSession, Tensor } from "graphexec";
import { WordPiece } from "./wordpiece.mjs";

const CELLS = 8; // along each side of the classifier's picture
const DARKEST = 16;
const MOST_TOKENS = 256;

/** @param {string} id @returns {any} */
const element = (id) => document.getElementById(id);

/** @param {string} tag @param {...(Node | string)} children */
function make(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
}

/** @type {Map<string, { key: string, session: InferenceSession }>} */
const sessions = new Map();

/**
 * Keeps one session for each purpose, until its URL or the provider changes.
 * @param {string} purpose @param {string} url @param {InferenceSession.SessionOptions} [options]
 */
async function sessionFor(purpose, url, options) {
    const provider = element("provider").value;
    const key = `${provider} ${url}`;
    const kept = sessions.get(purpose);
    if (kept?.key === key) return kept.session;
    sessions.delete(purpose);
    await kept?.session.release();
    const executionProviders = provider ? [provider] : [];
    const session = await InferenceSession.create(url, { executionProviders, ...options });
    sessions.set(purpose, { key, session });
    return session;
}

/**
 * A handler that does `work` once the last is done, and shows where it ran or why it failed.
 * @param {string} id of the status line @param {() => Promise<InferenceSession>} work
 */
function reporting(id, work) {
    const status = element(id);
    let last = Promise.resolve();
    const attempt = async () => {
        const start = performance.now();
        status.className = "";
        try {
            const { backends, notices } = await work();
            const time = `${(performance.now() - start).toFixed(1)} ms`;
            status.textContent = [`Ran on ${backends[0]} in ${time}`, ...notices].join(". ");
        } catch (error) {
            status.className = "failed";
            status.textContent = `${error}`;
        }
    };
    return () => {
        last = last.then(attempt);
    };
}

// ---- Digits ----

const pad = element("pad");
/** @type {[number, number][][]} */
const strokes = [];

/** @param {CanvasRenderingContext2D | OffscreenCanvasRenderingContext2D} pen @param {number} width */
function trace(pen, width) {
    Object.assign(pen, { lineWidth: width, lineCap: "round", lineJoin: "round" });
    pen.beginPath();
    for (const stroke of strokes) {
        pen.moveTo(...stroke[0]);
        for (const point of stroke) pen.lineTo(...point);
    }
    pen.stroke();
}

function paint() {
    const pen = pad.getContext("2d");
    pen.reset();
    trace(pen, 16);
}

/** The drawing as the classifier's were made: as high as the picture, centred, and counted in cells. */
function picture() {
    const fine = 4 * CELLS;
    const stroke = 5;
    const [xs, ys] = [0, 1].map((axis) => strokes.flat().map((point) => point[axis]));
    const [left, right, top, bottom] = [xs, ys].flatMap((all) => [
        Math.min(...all),
        Math.max(...all),
    ]);
    const scale = (fine - stroke) / Math.max(bottom - top, (right - left) * 1.4, 1);
    const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (
        new OffscreenCanvas(fine, fine).getContext("2d")
    );
    pen.translate(fine / 2, fine / 2);
    pen.scale(scale, scale);
    pen.translate(-(left + right) / 2, -(top + bottom) / 2);
    trace(pen, stroke / scale);

    const cells = new Float32Array(CELLS * CELLS);
    const { data } = pen.getImageData(0, 0, fine, fine);
    for (let pixel = 0; pixel < fine * fine; pixel++) {
        const cell = Math.floor(pixel / fine / 4) * CELLS + Math.floor((pixel % fine) / 4);
        cells[cell] += (data[4 * pixel + 3] / 255) * (DARKEST / 16);
    }
    return new Tensor("float32", cells, [1, CELLS, CELLS]);
}

const readDigit = reporting("digit-status", async () => {
    const session = await sessionFor("digits", "digits.onnx");
    if (strokes.length === 0) return session;
    const { digit, probabilities } = await session.run({ image: picture() });
    const meters = [...probabilities.data].map((value) => Object.assign(make("meter"), { value }));
    element("digit").textContent = `${digit.data[0]}`;
    element("odds").replaceChildren(...meters.map((meter) => make("li", meter)));
    return session;
});

pad.addEventListener("pointerdown", (/** @type {PointerEvent} */ event) => {
    pad.setPointerCapture(event.pointerId);
    strokes.push([[event.offsetX, event.offsetY]]);
    paint();
});
pad.addEventListener("pointermove", (/** @type {PointerEvent} */ event) => {
    if (!pad.hasPointerCapture(event.pointerId)) return;
    strokes.at(-1)?.push([event.offsetX, event.offsetY]);
    paint();
});
pad.addEventListener("pointerup", readDigit);
element("provider").addEventListener("change", () => strokes.length > 0 && readDigit());
element("clear").addEventListener("click", () => {
    strokes.length = 0;
    paint();
    for (const id of ["digit", "odds", "digit-status"]) element(id).replaceChildren();
});

// ---- Sentences ----

/** @param {string} folder */
async function loadTokenizer(folder) {
    const response = await fetch(`${folder}vocab.txt`);
    if (response.ok) return new WordPiece(await response.text());
    const download = "hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx vocab.txt";
    throw new Error(
        `${folder} has no vocab.txt. To get MiniLM: ${download} --local-dir build-web/example/minilm`,
    );
}

/**
 * Each sentence's mean token, at unit length.
 * @param {InferenceSession} session @param {number[][]} sentences their token ids
 */
async function embed(session, sentences) {
    const length = Math.max(...sentences.map((ids) => ids.length));
    /** @param {(id: number | undefined) => number} valueAt for a token, or for padding */
    const padded = (valueAt) => {
        const rows = sentences.flatMap((ids) =>
            Array.from({ length }, (_, at) => valueAt(ids[at])),
        );
        return new Tensor("int64", rows, [sentences.length, length]);
    };
    const { last_hidden_state: states } = await session.run({
        input_ids: padded((id) => id ?? 0),
        attention_mask: padded((id) => Number(id !== undefined)),
        token_type_ids: padded(() => 0),
    });
    const width = states.dims[2];
    const data = /** @type {Float32Array} */ (states.data);
    return sentences.map((ids, row) => {
        const sum = new Float64Array(width);
        for (let at = 0; at < ids.length * width; at++)
            sum[at % width] += data[row * length * width + at];
        const norm = Math.hypot(...sum);
        return sum.map((value) => value / norm);
    });
}

const compareSentences = reporting("embed-status", async () => {
    /** @type {string[]} */
    const lines = element("sentences")
        .value.split("\n")
        .filter((/** @type {string} */ line) => line.trim());
    if (lines.length === 0) throw new Error("there is no sentence");
    const folder = element("folder").value.replace(/\/?$/, "/");
    const tokenizer = await loadTokenizer(folder);
    const bar = element("progress");
    const session = await sessionFor("sentences", `${folder}onnx/model.onnx`, {
        onProgress: ({ loaded, total }) =>
            Object.assign(bar, { hidden: loaded === total, value: total ? loaded / total : 0 }),
    });
    const vectors = await embed(
        session,
        lines.map((line) => tokenizer.encode(line, MOST_TOKENS)),
    );
    const rows = vectors.map((vector, row) => {
        const cosine = vector.reduce((sum, value, at) => sum + value * vectors[0][at], 0);
        return make("tr", make("td", cosine.toFixed(4)), make("td", lines[row]));
    });
    element("similarities").replaceChildren(...rows);
    return session;
});

element("embed").addEventListener("click", compareSentences);
