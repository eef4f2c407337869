"""The C sources and how they are compiled. `setup.py` runs this file alone, so it imports nothing of ours."""

import zlib
from pathlib import Path

FOLDER = Path(__file__).parent / "csrc"

# It is no Python module, and with a second dot in its name nothing takes it for one.
LIBRARY_NAME = "kernels.x86-64.so"

# Contracting a product and a sum into one FMA would lose the reference's bits. The linker gets these too:
# with fast math in the user's CFLAGS, it would add code that turns denormals off in the whole process.
FLAGS = ["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden"]
FLAGS += ["-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off"]


def files() -> list[Path]:
    return sorted(FOLDER.glob("*.[ch]"))


def checksum() -> int:
    """What the library is stamped with, so that one built from other sources is never called."""
    return zlib.crc32(b"".join(path.read_bytes() for path in files()))
