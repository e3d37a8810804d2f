"""Published ONNX files that come inside Python packages."""

from importlib import metadata

import numpy as np
import onnx

from . import samples
from .layout import Array
from .published import Published
from .request import Request

LINE_HEIGHT = 48
VOICE_RATE = 16000
# A window of 512 samples, after 64 of context.
VOICE_SAMPLES = 576
FILE_BYTES = 2048


def _load(package: str, file: str) -> onnx.ModelProto:
    return onnx.load(str(metadata.distribution(package).locate_file(file)))


def _print(lines: int, height: int, width: int) -> Array:
    """Black text on white, scaled from -1 to 1, in NCHW."""
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (width, height), "white")
    for line in range(lines):
        text = samples.SENTENCES[line % len(samples.SENTENCES)]
        ImageDraw.Draw(page).text((4, 6 + LINE_HEIGHT * line), text, "black", font_size=28)
    return np.ascontiguousarray(np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)


def text_detector(_: Request) -> Published:
    feeds = [{"x": _print(12, 640, 640)}, {"x": _print(3, 160, 352)}]
    return _load("rapidocr", "rapidocr/models/PP-OCRv6_det_small.onnx"), feeds


def text_recogniser(_: Request) -> Published:
    feeds = [{"x": _print(1, LINE_HEIGHT, width)} for width in (320, 744)]
    return _load("rapidocr", "rapidocr/models/PP-OCRv6_rec_small.onnx"), feeds


def text_orientation(_: Request) -> Published:
    """Its text is faint: with a clear one it is so sure that a small error would not show."""
    line = _print(1, LINE_HEIGHT, 192) / 40
    feeds = [{"x": line}, {"x": np.concatenate([line, line[:, :, ::-1, ::-1]])}]
    return _load("rapidocr", "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"), feeds


def file_types(_: Request) -> Published:
    texts = " ".join(samples.SENTENCES).encode(), b'{"ferry": [7, 19], "open": true}\n'
    rows = np.stack([np.resize(np.frombuffer(text, np.uint8), FILE_BYTES) for text in texts])
    feeds = [{"bytes": rows[:1]}, {"bytes": rows}]
    return _load("magika", "magika/models/standard_v3_3/model.onnx"), feeds


def voice_detector(_: Request) -> Published:
    sound = samples.vowels(1)[VOICE_RATE // 8 :]
    feeds = [
        {
            "input": sound[: batch * VOICE_SAMPLES].reshape(batch, -1),
            "state": np.zeros((2, batch, 128), np.float32),
            "sr": np.array(VOICE_RATE),
        }
        for batch in (1, 4)
    ]
    return _load("silero-vad", "silero_vad/data/silero_vad.onnx"), feeds
