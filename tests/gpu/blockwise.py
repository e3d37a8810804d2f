"""NF4 and FP4 on CUDA: against the host, against bitsandbytes, and past 2^31 values."""

import ctypes
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from bitsandbytes import functional as peer

from bench.packed import DTYPES, INT_MAX, NESTED_BLOCKS, NESTED_BOOK, Packed, dequantize, quantize
from bench.quantizer import BOOKS, CUDA, HOST, Quantizer
from tests.gpu.cases import note, parse_options, run_cases

BLOCKS = (32, 64, 128, 256, 4096)
ZERO_CODES = {"nf4": 7, "fp4": 0}

# The widest gap between two values of nested statistics.
NESTED_STEP = 0.0141


def same_bits(left, right):
    bytes_of = [array.view(-1).view(torch.uint8) for array in (left, right)]
    if all(array.numel() % 8 == 0 and array.data_ptr() % 8 == 0 for array in bytes_of):
        bytes_of = [array.view(torch.int64) for array in bytes_of]
    return torch.equal(*bytes_of)


def decoded_by_peer(packed, dtype):
    codes = packed.arrays["codes"].view(-1, 1)
    return peer.dequantize_4bit(codes, packed.peer_state(dtype)).view(-1)


def samples(book, block, dtype, is_nested):
    """Each kind of values. Each tensor has a partial last block and an odd count."""
    noise = torch.randn(2**16 + 21)
    few = noise[: 4 * 4096]
    levels = peer.get_4bit_type(book, device="cpu").sort().values
    limits = ((levels[1:] + levels[:-1]) / 2).repeat(len(few) // 15 + 1)[: len(few)]
    limits[::block] = 1
    on_limits = limits * (few[::block].abs() + 0.5).repeat_interleave(block)
    tiny, huge = (1e-6, 1e4) if dtype == torch.float16 else (1e-30, 1e30)
    if is_nested:
        # One offset serves the whole tensor, so sizes that are far apart would hide one another.
        kinds = {
            "mixed": [few * 0, on_limits, noise],
            "tiny": [noise * tiny],
            "huge": [noise * huge],
        }
    else:
        # bitsandbytes takes float32 subnormals, and the reciprocals of its largest numbers, as 0.
        extreme = [few * 1e-39, noise.tanh() * torch.finfo(dtype).max]
        kinds = {"mixed": [few * 0, few * tiny, few * huge, on_limits, noise], "extreme": extreme}
    return {kind: torch.cat(parts).to(dtype) for kind, parts in kinds.items()}


def count_differing_codes(values, ours, its_codes, is_rehearsal):
    """Asserts that each lies on the threshold between the two, or in a block of zeros."""
    codes = ours.arrays["codes"]
    places = (codes != its_codes).nonzero()
    at = 2 * places + torch.arange(2, device=places.device)
    inside = at.clamp(max=ours.count - 1)
    parts = (
        at,
        codes[places],
        its_codes[places],
        values[inside],
        ours.arrays["absmax"][inside // ours.block],
    )
    at, mine, theirs, values, absmax = (part.cpu() for part in parts)
    mine, theirs = (torch.cat([both >> 4, both & 15], dim=1).long() for both in (mine, theirs))
    assert (mine[absmax == 0] == ZERO_CODES[ours.book]).all()
    levels = peer.get_4bit_type(ours.book, device="cpu")
    differs = (mine != theirs) & (absmax != 0) & (at < ours.count)
    if is_rehearsal:
        differs &= levels[mine] != levels[theirs]  # its CPU code swaps FP4's two zeros
    distance = (values.double() / absmax - (levels[mine] + levels[theirs]) / 2).abs()[differs]
    assert (distance < 1e-6).all(), f"{distance.max()} from a threshold"
    return len(distance)


def nested_statistics(packed):
    codes, widest = packed.arrays["absmax_codes"], packed.arrays["nested_absmax"]
    scales = widest[:, None].expand(-1, NESTED_BLOCKS).flatten()[: len(codes)]
    return NESTED_BOOK.to(codes.device)[codes.int()] * scales + packed.arrays["nested_offset"]


def check_nesting(nested, absmax):
    """The nested statistics are the nearest to those of the whole tensor."""
    offset = nested.arrays["nested_offset"]
    torch.testing.assert_close(offset[0].double(), absmax.double().mean(), rtol=2e-7, atol=0)
    spread = torch.nn.functional.pad((absmax - offset).abs(), (0, -len(absmax) % NESTED_BLOCKS))
    widest = spread.view(-1, NESTED_BLOCKS).amax(dim=1)
    assert same_bits(nested.arrays["nested_absmax"], widest)
    allowed = widest.repeat_interleave(NESTED_BLOCKS)[: len(absmax)] * NESTED_STEP / 2
    assert ((nested_statistics(nested) - absmax).abs() <= allowed + 1e-6 * offset).all()


def compare_nesting(ours, its):
    offset = float(its.arrays["nested_offset"])
    for name in ("nested_offset", "nested_absmax"):
        torch.testing.assert_close(
            ours.arrays[name], its.arrays[name], rtol=1e-6, atol=1e-6 * offset
        )
    widest = its.arrays["nested_absmax"].max()
    gap = (nested_statistics(ours) - nested_statistics(its)).abs().max()
    assert gap <= widest * NESTED_STEP + 2e-6 * offset


class Checks:
    def __init__(self, options):
        self.options = options
        self.memory = HOST if options.small else CUDA
        self.ours = Quantizer(options.library, self.memory)
        self.host = Quantizer(options.library, HOST)
        self.piece = 2**20 if options.small else 2**30  # whole groups of the largest blocks
        self.noise = None

    def compile(self, forms):
        """Fills the kernel cache on all cores. A failure shows again in its case."""

        def convert(values, book, block):
            quantizer = Quantizer(self.options.library, self.memory)
            packed = quantize(quantizer, values, book, block)
            if book == "nf4":
                dequantize(quantizer, packed, values.dtype)

        with ThreadPoolExecutor(16) as pool:
            for form in forms:
                pool.submit(convert, *form)

    def against_host(self, values, ours):
        decoded = dequantize(self.ours, ours, values.dtype).cpu()
        expected = quantize(self.host, values.cpu(), ours.book, ours.block, ours.is_nested)
        for name, array in ours.to("cpu").arrays.items():
            assert same_bits(array, expected.arrays[name]), name
        assert same_bits(decoded, dequantize(self.host, expected, values.dtype))

    def against_peer(self, values, ours):
        """Returns how many codes differ."""
        options = {"blocksize": ours.block, "quant_type": ours.book}
        codes, state = peer.quantize_4bit(values, compress_statistics=ours.is_nested, **options)
        its = Packed.of_peer(codes, state)
        its_by_us = dequantize(self.ours, its, values.dtype)
        its_by_it = peer.dequantize_4bit(codes, state).view(-1)
        ours_by_us = dequantize(self.ours, ours, values.dtype)
        ours_by_it = decoded_by_peer(ours, values.dtype)

        # Each wait for a GPU that others share costs milliseconds.
        place = "cpu" if len(values) < 2**20 else values.device
        ours, its = ours.to(place), its.to(place)
        assert torch.equal(its_by_us.to(place), its_by_it.to(place))
        assert torch.equal(ours_by_us.to(place), ours_by_it.to(place))
        if ours.is_nested:
            check_nesting(ours, ours.arrays["absmax"])
            compare_nesting(ours, its)
        else:
            assert same_bits(ours.arrays["absmax"], its.arrays["absmax"])
        return count_differing_codes(
            values.to(place), ours, its.arrays["codes"], self.options.small
        )

    def ordinary(self, dtype, book, block, is_nested):
        for kind, made in samples(book, block, dtype, is_nested).items():
            values = made.to(self.options.device)
            try:
                ours = quantize(self.ours, values, book, block, is_nested)
                self.against_host(values, ours)
                if kind != "extreme":
                    self.against_peer(values, ours)
            except AssertionError as error:
                error.args = (f"on {kind} values: {error}",)
                raise

    def share_of_differing_codes(self, dtype, book):
        values = torch.randn(self.piece // 16, device=self.options.device).to(dtype)
        shares = {}
        for block in BLOCKS:
            differing = self.against_peer(values, quantize(self.ours, values, book, block))
            shares[block] = differing / len(values)
        remark = ", ".join(f"{share:.4%} at {block}" for block, share in shares.items())
        assert max(shares.values()) < 2e-4 or not values.is_cuda, remark
        return remark

    def matrix_in_wider_storage(self, book):
        values = torch.randn(96, 200, device=self.options.device).bfloat16()
        flat = quantize(self.ours, values.view(-1), book, 64)
        storage = values.new_zeros(values.numel() // 4, 1)
        ours = Packed(book, values.numel(), 64, flat.arrays | {"codes": storage})
        self.ours.quantize(DTYPES[values.dtype], values.data_ptr(), ours.view())
        assert same_bits(storage, flat.arrays["codes"])
        codes, state = peer.quantize_4bit(values, quant_type=book, quant_storage=torch.bfloat16)
        its = Packed.of_peer(codes, state)
        count_differing_codes(values.view(-1), flat, its.arrays["codes"], self.options.small)
        decoded = peer.dequantize_4bit(codes, state).view(-1)
        assert torch.equal(dequantize(self.ours, its, values.dtype), decoded)
        given = torch.empty_like(values) if values.is_cuda else None  # its CPU code takes none
        given = peer.dequantize_4bit(storage, state, out=given)
        assert torch.equal(dequantize(self.ours, ours, values.dtype), given.view(-1))

    def unaligned(self):
        values = torch.randn(70001, device=self.options.device).half()[1:]
        self.against_host(values, quantize(self.ours, values, "nf4", 64, True))

    def captured(self):
        """A capture fails if a call waits, allocates, or strays from the caller's stream."""
        values = torch.randn(70001, device="cuda").half()
        expected = dequantize(self.ours, quantize(self.ours, values, "nf4", 64, True), torch.half)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph):
                self.ours.stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
                packed = quantize(self.ours, values, "nf4", 64, True)
                decoded = dequantize(self.ours, packed, torch.half)
        finally:
            self.ours.stream = ctypes.c_void_p()
        decoded.zero_()
        graph.replay()
        assert same_bits(decoded, expected)

    def large_values(self, dtype):
        if self.noise is None or self.noise.dtype != dtype:
            self.noise = None
            self.noise = torch.empty(
                4 * self.piece + 12345, dtype=dtype, device=self.options.device
            )
            for piece in self.noise.split(self.piece):
                piece.normal_()
        return self.noise

    def piece_of(self, packed, index):
        blocks = self.piece // packed.block
        lengths = {"codes": self.piece // 2, "nested_absmax": blocks // NESTED_BLOCKS}
        arrays = {
            name: array
            if name == "nested_offset"
            else array.split(lengths.get(name, blocks))[index]
            for name, array in packed.arrays.items()
        }
        count = min(self.piece, packed.count - index * self.piece)
        return Packed(packed.book, count, packed.block, arrays)

    def large(self, dtype, book, block, count):
        values = self.large_values(dtype)[:count]
        whole = quantize(self.ours, values, book, block)
        decoded = dequantize(self.ours, whole, dtype)
        for index, piece in enumerate(values.split(self.piece)):
            part = quantize(self.ours, piece, book, block)
            for name, array in self.piece_of(whole, index).arrays.items():
                assert same_bits(array, part.arrays[name]), f"{name} of piece {index}"
            assert same_bits(decoded.split(self.piece)[index], dequantize(self.ours, part, dtype))
            assert self.against_peer(piece, part) <= 2e-4 * self.piece or not piece.is_cuda
        del decoded

        nested = quantize(self.ours, values, book, block, True)
        assert same_bits(nested.arrays["codes"], whole.arrays["codes"])
        check_nesting(nested, whole.arrays["absmax"])
        for index, piece in enumerate(dequantize(self.ours, nested, dtype).split(self.piece)):
            assert torch.equal(piece, decoded_by_peer(self.piece_of(nested, index), dtype))

    def cases(self):
        found = {}

        def add(check, *arguments):
            words = [check.__name__, *(str(item).removeprefix("torch.") for item in arguments)]
            found[" ".join(words)] = partial(check, *arguments)

        for form in itertools.product(DTYPES, BOOKS, BLOCKS, (False, True)):
            add(self.ordinary, *form)
        for form in itertools.product(DTYPES, BOOKS):
            add(self.share_of_differing_codes, *form)
        for book in BOOKS:
            add(self.matrix_in_wider_storage, book)
        add(self.unaligned)
        limit = 2 * self.piece - 1
        assert self.options.small or limit == INT_MAX
        for dtype, book in itertools.product(DTYPES, BOOKS):
            for count in (limit, limit + 1, limit + 63, limit + 65, 4 * self.piece + 12345):
                add(self.large, dtype, book, 64, count)
        for count in (limit + 4095, limit + 4097):
            add(self.large, torch.float32, "nf4", 4096, count)
        if not self.options.small:
            add(self.captured)
        return found


def main():
    options = parse_options(__doc__)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    note("compiling")
    checks = Checks(options)
    # Any bytes will do for compiling, and the largest count brings the 64-bit kernels.
    memory = torch.empty(2 * checks.piece, device=options.device)
    counts = [(1, block) for block in reversed(BLOCKS)] + [(2 * checks.piece, 64)]
    checks.compile(
        (memory.view(dtype)[:count], book, block)
        for (count, block), dtype, book in itertools.product(counts, DTYPES, BOOKS)
    )
    del memory
    return run_cases(checks.cases(), options)


if __name__ == "__main__":
    sys.exit(main())
