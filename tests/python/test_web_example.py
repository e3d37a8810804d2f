"""The example page, worked by its controls, and the code in the manual's page for the browser."""

import re
import shutil

import numpy as np
import pytest
from harness import DIGITS, ROOT
from test_generate import QWEN

from models import reference

pytestmark = pytest.mark.web

# Strokes on the pad, whose sides are 224 pixels.
DRAWINGS = {
    "0": [(112 + 55 * np.sin(turn), 112 - 85 * np.cos(turn)) for turn in np.linspace(0, 6.3, 16)],
    "3": [(70, 40), (120, 28), (150, 60), (110, 105), (160, 140), (140, 190), (70, 190)],
}
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] the cat dog ##s sleep ##ing cafe , !"
SENTENCES = {
    "The cats, sleeping!": [2, 4, 5, 7, 11, 8, 9, 12, 3],
    "Café dogs": [2, 10, 6, 7, 3],
    "<b>the</b> zebra": [2, 1, 1, 1, 4, 1, 1, 1, 1, 1, 3],
}


@pytest.fixture
def example(page):
    page.open(f"{page.site.url}/example/index.html")
    yield page
    assert page.happened("Runtime.exceptionThrown") == []
    page.reload()


def status(page, name):
    """Waits until the status line has text, and takes it."""
    return page.do(
        """
        const line = document.getElementById(name);
        while (!line.textContent) await new Promise((resolve) => setTimeout(resolve, 10));
        const text = line.textContent;
        line.textContent = "";
        return text;""",
        name=name,
    )


def choose(page, label):
    page.evaluate("document.getElementById('provider').focus()")
    for letter in label:
        page.call("Input.dispatchKeyEvent", type="char", text=letter)


def draw(page, points):
    left, top = page.evaluate("(({ x, y }) => [x, y])(pad.getBoundingClientRect())")
    kinds = ["mousePressed", *["mouseMoved"] * len(points), "mouseReleased"]
    for kind, (x, y) in zip(kinds, [points[0], *points, points[-1]], strict=True):
        place = {"x": left + x, "y": top + y}
        page.call("Input.dispatchMouseEvent", type=kind, button="left", buttons=1, **place)


def fill(page, selector, text):
    page.click(selector)
    page.evaluate("document.activeElement.select()")
    page.call("Input.insertText", text=text)


@pytest.mark.parametrize(("label", "backend"), [("", "cpu"), ("W", "webgpu")])
def test_it_reads_the_digits_that_are_drawn(example, label, backend):
    choose(example, label)
    for digit, points in DRAWINGS.items():
        draw(example, points)
        assert status(example, "digit-status").startswith(f"Ran on {backend} in")
        assert example.texts("#digit") == [digit]
        assert len(example.texts("#odds meter")) == 10
        example.click("#clear")
        assert example.texts("#digit") == [""]


def similarities(model, rows):
    session = reference.open_session(model)
    means = []
    for row in rows:
        ids = np.array([row], np.int64)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        means.append(session.run(["last_hidden_state"], feed)[0][0].mean(0))
    units = means / np.linalg.norm(means, axis=1, keepdims=True)
    return units @ units[0]


def assert_compares(page, folder, sentences):
    fill(page, "#folder", page.site.publish(folder))
    fill(page, "#sentences", "\n".join(sentences))
    page.click("#embed")
    assert status(page, "embed-status").startswith("Ran on cpu in")
    assert page.texts("#similarities td:last-child") == list(sentences)
    shown = [float(text) for text in page.texts("#similarities td:first-child")]
    expected = similarities(folder / "onnx" / "model.onnx", sentences.values())
    np.testing.assert_allclose(shown, expected, atol=1e-4)


def test_it_compares_sentences_as_onnx_runtime_does(example, network, tmp_path):
    fill(example, "#folder", example.site.publish(tmp_path))
    example.click("#embed")
    assert "hf download" in status(example, "embed-status")
    (tmp_path / "onnx").symlink_to(network("minilm"))
    (tmp_path / "vocab.txt").write_text(VOCABULARY.replace(" ", "\r\n"))
    assert_compares(example, tmp_path, SENTENCES)


@pytest.mark.long
def test_it_compares_sentences_with_the_published_minilm(example, tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    (tmp_path / "onnx").mkdir()
    for name in ("onnx/model.onnx", "vocab.txt"):
        (tmp_path / name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    tokenizer = BertWordPieceTokenizer(str(tmp_path / "vocab.txt"))
    texts = ["A man plays the guitar.", "Naïve strumming isn't $5 (東京)!", "Stocks fell 3.2%"]
    assert_compares(example, tmp_path, {text: tokenizer.encode(text).ids for text in texts})


def test_the_code_in_the_manual_runs(page, tmp_path):
    """Its blocks run in order, as one module."""
    text = (ROOT / "docs" / "browser.md").read_text("utf-8")
    code = "".join(re.findall(r"^```js\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    code = code.replace('from "graphexec"', 'from "/package/graphexec.mjs"')
    shutil.copy(DIGITS, tmp_path)
    (tmp_path / "qwen").symlink_to(QWEN)
    (tmp_path / "manual.mjs").write_text(code, "utf-8")
    (tmp_path / "index.html").write_text("<!doctype html>")
    page.open(page.site.url + page.site.publish(tmp_path / "index.html"))
    try:
        page.do("await import('./manual.mjs')")
        printed = [
            call["args"][0].get("value") for call in page.happened("Runtime.consoleAPICalled")
        ]
    finally:
        page.reload()
    assert "webgpu" in printed
    assert len(printed) > 8
