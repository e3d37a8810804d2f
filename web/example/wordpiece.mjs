// BERT's uncased tokenizer.

const PUNCTUATION = "\\p{P}!-/:-@\\[-`{-~";
const ALONE = `${PUNCTUATION}\\p{Unified_Ideograph}`;
const WORD = new RegExp(`[${ALONE}]|[^\\s${ALONE}]+`, "gu");
const LONGEST_WORD = 100;

export class WordPiece {
    #ids;

    /** @param {string} vocabulary a token on each line */
    constructor(vocabulary) {
        this.#ids = new Map(vocabulary.split(/\r?\n/).map((token, id) => [token, id]));
    }

    /** The longest pieces that spell the word, from its start. @param {string} word */
    #split(word) {
        const pieces = [];
        for (let start = 0, end = word.length; start < word.length; end--) {
            if (end === start || word.length > LONGEST_WORD) return ["[UNK]"];
            const piece = (start > 0 ? "##" : "") + word.slice(start, end);
            if (!this.#ids.has(piece)) continue;
            pieces.push(piece);
            [start, end] = [end, word.length + 1];
        }
        return pieces;
    }

    /** @param {string} text @param {number} most tokens */
    encode(text, most) {
        const plain = text
            .toLowerCase()
            .normalize("NFD")
            .replace(/[\p{Mn}\p{Cf}]/gu, "");
        const pieces = (plain.match(WORD) ?? []).flatMap((word) => this.#split(word));
        const tokens = ["[CLS]", ...pieces.slice(0, most - 2), "[SEP]"];
        return tokens.map((token) => this.#ids.get(token) ?? 0);
    }
}
