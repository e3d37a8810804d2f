// The other side of web/native/exchange.h: options go in by name, and reports come out as objects.
/** @import { Heap } from "./heap.mjs" */

/** @typedef {Record<string, number | bigint | boolean | undefined>} CallOptions */

export class Exchange {
    /** @type {CallOptions} */
    options = {};
    /** @type {any[]} The report being built, and what is open in it. */
    #open = [];

    /** @param {() => void} describe makes the library put one object or list */
    report(describe) {
        this.#open = [[]];
        describe();
        return this.#open.pop()[0];
    }

    /** @param {() => Heap} heap */
    imports(heap) {
        /** @param {number} name */
        const option = (name) => this.options[heap().text(name)];
        /** @param {number} name @param {unknown} value */
        const put = (name, value) => {
            const parent = this.#open.at(-1);
            if (name) parent[heap().text(name)] = value;
            else parent.push(value);
        };
        /** @type {Record<string, (...numbers: number[]) => unknown>} */
        const imports = {
            has: (name) => option(name) !== undefined,
            real: (name) => Number(option(name) ?? 0),
            integer: (name) => BigInt(option(name) ?? 0),
            address: (name) => option(name) ?? 0,
            open: (name, isList) => {
                const made = isList ? [] : {};
                put(name, made);
                this.#open.push(made);
            },
            close: () => this.#open.pop(),
            putText: (name, text) => put(name, text ? heap().text(text) : null),
            putNumber: put,
            putFlag: (name, flag) => put(name, flag !== 0),
        };
        return imports;
    }
}
