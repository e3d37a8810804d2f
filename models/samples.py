"""Inputs for the models: sentences, photographs and sound."""

import numpy as np

from .layout import Array, Feed
from .request import Request

SENTENCES = (
    "The ferry leaves the harbour at seven, whatever the weather.",
    "Bread rises slowly in a cold kitchen, so the baker starts the dough the evening before, "
    "folds it twice before midnight, and lights the oven while the street is still dark.",
    "Where is the nearest station?",
    "A compiler turns source code into instructions that a processor can run.",
)
# "Hello." and "The ferry leaves at seven."
PHONEMES = ("həlˈoʊ.", "ðə fˈɛɹi lˈiːvz æt sˈɛvən.")  # noqa: RUF001
DEFAULT_LENGTH = 128

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def _encoder_feed(ids: Array, mask: Array) -> Feed:
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def tokenize(repository: str, sentences: list[str], length: int | None = None) -> Feed:
    """`sentences` padded to the longest of them, or padded and cut to `length`."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    if length:
        tokenizer.enable_truncation(length)
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    return _encoder_feed(ids, mask)


def sentence_feeds(repository: str, request: Request) -> list[Feed]:
    """One sentence, then a padded batch of three."""
    if request.sized:
        sentences = [SENTENCES[row % len(SENTENCES)] for row in range(request.batch or 1)]
        return [tokenize(repository, sentences, request.length)]
    return [tokenize(repository, list(SENTENCES[:1])), tokenize(repository, list(SENTENCES[1:]))]


def random_tokens(vocabulary: int, batch: int, length: int) -> Feed:
    """Rows of random tokens, of which all but the first end in padding."""
    generator = np.random.default_rng([batch, length])
    lengths = generator.integers(1, length, batch, endpoint=True)
    lengths[0] = length
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    feed = _encoder_feed(generator.integers(1, vocabulary, (batch, length)) * mask, mask)
    feed["token_type_ids"] = (np.arange(length) > lengths[:, None] // 2) * mask
    return feed


def random_token_feeds(vocabulary: int, request: Request) -> list[Feed]:
    if request.sized:
        return [random_tokens(vocabulary, request.batch or 1, request.length or DEFAULT_LENGTH)]
    return [random_tokens(vocabulary, 1, DEFAULT_LENGTH), random_tokens(vocabulary, 3, 37)]


def photographs(batch: int, height: int, width: int) -> Array:
    """Crops of scikit-learn's two sample photographs, normalised as for ImageNet, in NCHW."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    images = []
    for index in range(batch):
        original = originals[index % len(originals)]
        side = original.shape[0]
        left = (100 + 37 * (index // len(originals))) % (original.shape[1] - side)
        crop = Image.fromarray(original[:, left : left + side]).resize((width, height))
        images.append((np.asarray(crop) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION)
    return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32)


def photograph_feeds(side: int, request: Request) -> list[Feed]:
    batches = [request.batch] if request.batch else [1, 2]
    return [{"pixel_values": photographs(batch, side, side)} for batch in batches]


def vowels(seconds: float, rate: int = 16000) -> Array:
    """Like a voice: harmonics of a gliding pitch that swell by syllables, over faint noise."""
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(2 * np.pi * 0.7 * time)) / rate
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.01, time.size)
    sound: Array = 0.2 * voice * np.sin(2 * np.pi * 1.5 * time) ** 2 + noise
    return sound.astype(np.float32)
