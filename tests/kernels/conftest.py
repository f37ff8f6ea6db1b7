from tests.kernels.attention_support import heads, machine  # noqa: F401
from tests.kernels.gemm_support import matrix, tiled  # noqa: F401
