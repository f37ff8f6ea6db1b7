import json
from importlib.util import find_spec

import pytest

import cute
from cute.dialects.targets.amd import toolkit


def _has_toolchain():
    try:
        return bool(find_spec("llvmlite") and find_spec("msgpack") and toolkit.find_linker())
    except cute.ToolchainError:
        return False


needs_toolchain = pytest.mark.skipif(not _has_toolchain(), reason="needs llvmlite and ld.lld")
needs_device_libraries = pytest.mark.skipif(
    not toolkit.device_libraries(), reason="needs ROCm's device libraries"
)


def usages(compiled):
    """What the code object's metadata says of each kernel."""
    return list(json.loads(compiled._program.binary.report).values())
