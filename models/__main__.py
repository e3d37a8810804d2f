"""Writes models, with inputs and ONNX Runtime's outputs, as folders in ONNX's test layout."""

import argparse
import sys
from functools import partial
from pathlib import Path

from . import catalog, workers
from .program import positive
from .request import EXPORTERS, Request


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME", choices=catalog.CATALOG, help="%(choices)s")
    add("-o", "--output", type=Path, default=catalog.CACHE, metavar="DIR")
    add("--exporter", choices=EXPORTERS, help="default: the published file, else torchscript")
    add("--random", action="store_true", help="random weights; needs no network")
    add("--fp16", action="store_true", help="export a half module, or convert a published file")
    add("--convert", action="store_true", help="fp16 by converting the float32 export")
    add("--all-forms", action="store_true", help="both exporters, each in float32 and fp16")
    add("--batch", type=positive, metavar="N", help="one data set with this batch size")
    add("--length", type=positive, metavar="N", help="one data set with this many tokens")
    add("--keep", action="store_true", help="leave folders that exist as they are")
    add("-j", "--jobs", type=positive, default=1, metavar="N", help="models made at once")
    return parser


def _requests(options: argparse.Namespace) -> list[Request]:
    forms = [(options.exporter, options.fp16 or options.convert)]
    if options.all_forms:
        forms = [(exporter, fp16) for exporter in EXPORTERS for fp16 in (False, True)]
    requests = (
        Request(
            name, exporter, options.random, fp16, options.convert, options.batch, options.length
        )
        for name in options.names
        for exporter, fp16 in forms
    )
    return list(dict.fromkeys(map(catalog.resolve, requests)))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    try:
        requests = _requests(options)
    except ValueError as error:
        parser.error(str(error))
    if options.keep:
        requests = [each for each in requests if not (options.output / each.folder_name).exists()]
    jobs = {each.folder_name: partial(catalog.make, each, options.output) for each in requests}
    return 0 if workers.run_all(jobs, options.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
