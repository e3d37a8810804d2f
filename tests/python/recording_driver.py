"""Running on tests/c/plugins/recording_driver.c, and reading what it has recorded."""

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

KIB = 1024

# The shared memory that a block may have, from the table "Technical Specifications per Compute
# Capability" of NVIDIA's CUDA C++ Programming Guide. The other limits are the same for all of them.
SHARED_BYTES = {80: 163 * KIB, 86: 99 * KIB, 89: 99 * KIB, 90: 227 * KIB, 100: 227 * KIB}
SHARED_BYTES |= {75: 64 * KIB, 120: 99 * KIB}
THREADS, REGISTERS, THREAD_REGISTERS, CLUSTER = 1024, 64 * KIB, 255, 8


class Card:
    """`environment` makes a process find this card, and no other."""

    def __init__(self, gx, arch, sm_count, driver=13000):
        self.folder = Path(tempfile.mkdtemp(dir=gx.scratch))
        self.environment = {
            "LD_LIBRARY_PATH": str(gx.path.with_name("recording_driver")),
            "GX_TEST_GPU": f"{arch} {sm_count} {SHARED_BYTES[arch]} {driver}",
            "GX_TEST_RECORD": str(self.folder),
        }

    def modules(self):
        return {int(path.stem): path.read_bytes() for path in self.folder.glob("*.cubin")}

    def launches(self):
        """The distinct (module, threads, dynamic shared bytes, blocks in a cluster)."""
        lines = (self.folder / "launches").read_text().splitlines()
        return {tuple(map(int, line.split())) for line in lines}


@dataclass
class Resources:
    arch: int
    registers: int = 0
    stack_bytes: int = 0
    shared_bytes: int = 0


def _sections(cubin):
    (start,) = struct.unpack_from("<Q", cubin, 0x28)
    size, count, names_at = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, start + size * index) for index in range(count)]
    for name, offset, length in headers:
        yield cubin[headers[names_at][1] + name :].split(b"\0", 1)[0].decode(), offset, length


def resources_of(cubin):
    """What the compiler wrote into a module with one kernel."""
    sized, register_count, least_stack = 4, 0x2F, 0x12
    abi, flags = cubin[8], struct.unpack_from("<I", cubin, 0x30)[0]
    found = Resources(arch=flags >> 8 & 0xFF if abi >= 8 else flags & 0xFF)
    for name, offset, length in _sections(cubin):
        if name.startswith(".nv.shared.gx_"):
            found.shared_bytes += length
        at = offset
        while name == ".nv.info" and at < offset + length:
            form, attribute, size = struct.unpack_from("<BBH", cubin, at)
            if attribute in (register_count, least_stack):
                member = "registers" if attribute == register_count else "stack_bytes"
                (value,) = struct.unpack_from("<I", cubin, at + 8)
                setattr(found, member, max(getattr(found, member), value))
            at += 4 + (size if form == sized else 0)
    return found
