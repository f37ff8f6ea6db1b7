"""Mistakes with TMA descriptors that a kernel edits."""

import pytest

import cute
from cute.utils import TensorMapUpdateMode
from tests.helpers import fake, refused
from tests.language.descriptor_cases import moving_windows


@pytest.mark.parametrize("mode", TensorMapUpdateMode)
def test_an_edit_must_be_acquired(mode):
    with cute.testing.checked(), pytest.raises(cute.RaceError, match="fence_tma_desc_acquire"):
        moving_windows(mode, acquires=False).run("cpu")


@pytest.mark.parametrize("mode", TensorMapUpdateMode)
def test_only_a_descriptor_can_be_edited(mode):
    with pytest.raises(cute.MemoryAccessError, match="holds no TMA descriptor"):
        moving_windows(mode, fills=False).run("cpu")


def test_an_internal_type_that_would_round_is_refused():
    @cute.jit
    def host(x):
        op = cute.nvgpu.cpasync.CopyBulkTensorTileG2SOp()
        cute.nvgpu.cpasync.make_tiled_tma_atom(op, x, x.layout, (8, 8), internal_type=cute.TFloat32)

    with refused(cute.ArgumentError, "cannot round"):
        cute.compile(host, fake((8, 8), cute.Float32))
