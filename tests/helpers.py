from contextlib import contextmanager

import pytest

import cute


@contextmanager
def refused(kind, *phrases, at=None):
    """Expect a `kind` that says `phrases`, offers a fix, and quotes a line that holds `at`."""
    with pytest.raises(kind) as caught:
        yield
    error = caught.value
    assert isinstance(error, cute.CuteError) and error.fix
    for phrase in phrases:
        assert phrase in str(error)
    assert "/tests/" in error.where.file
    assert at is None or at in error.where.quote()[0]


def compile_kernel(body, *arguments, arch="sm_90a", decorator=cute.kernel, **launch):
    """Compile a launch of `body` as a kernel."""
    kernel = decorator(body)

    @cute.jit
    def host(*given):
        kernel(*given).launch(**{"block": 128, **launch})

    return cute.compile[cute.GPUArch(arch)](host, *arguments)


def fake(shape, dtype=cute.Float16, align=16):
    """A row-major fake tensor."""
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(
        dtype, shape, stride_order=order, assumed_align=align
    )
