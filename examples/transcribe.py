"""Writes down what is said in a sound file.

Usage: python examples/transcribe.py FOLDER SOUND

FOLDER holds Whisper, from Optimum or from onnxruntime-genai's builder. It needs graphexec's extra
`text`, and `pip install soundfile soxr` to read the sound.
"""

import argparse
from pathlib import Path

import soundfile
import soxr

from graphexec.text import SAMPLE_RATE, TextModel


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes down what is said in a sound file.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("sound", type=Path, help="such as WAV, FLAC or MP3")
    parser.add_argument("--language", help="such as en; by default, the model tells it")
    options = parser.parse_args()
    channels, rate = soundfile.read(options.sound, always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, SAMPLE_RATE)
    print(TextModel(options.folder).transcribe(samples, language=options.language))


if __name__ == "__main__":
    main()
