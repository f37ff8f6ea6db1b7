"""Launches the exported GEMM's CUBIN through cuda-python, from its manifest alone.

Usage: python launch_cubin.py bundle/gemm.json
"""

import json
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cuda
from launch_plan import plan

M, N, K = 300, 264, 136


def checked(outcome):
    status, *results = outcome
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status)
    return results[0] if results else None


def attribute(name):
    key = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return checked(cuda.cuDeviceGetAttribute(key, 0))


def encode(described):
    if 0 in described["extents"]:
        return cuda.CUtensorMap()
    return checked(
        cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType(described["data_type"]),
            len(described["extents"]),
            described["address"],
            [cuda.cuuint64_t(each) for each in described["extents"]],
            [cuda.cuuint64_t(each) for each in described["strides"]],
            [cuda.cuuint32_t(each) for each in described["box"]],
            [cuda.cuuint32_t(1) for _ in described["box"]],
            cuda.CUtensorMapInterleave(described["interleave"]),
            cuda.CUtensorMapSwizzle(described["swizzle"]),
            cuda.CUtensorMapL2promotion(described["l2_promotion"]),
            cuda.CUtensorMapFloatOOBfill(described["out_of_bounds_fill"]),
        )
    )


def launch(module, described):
    """The CUBIN knows its cluster's shape. `use_pdl` only allows an early start, so is ignored."""
    kernel = checked(cuda.cuModuleGetFunction(module, described["kernel"].encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cuda.cuFuncSetAttribute(kernel, limit, described["shared_bytes"]))
    # On a little-endian machine, a narrower integer is the start of a 64-bit one.
    values = [
        encode(each["tensor_map"]) if "tensor_map" in each else np.array(each["value"], np.int64)
        for each in described["parameters"]
    ]
    table = np.array([x.getPtr() if hasattr(x, "getPtr") else x.ctypes.data for x in values])
    sizes = *described["grid"], *described["block"], described["shared_bytes"]
    call = kernel, *sizes, described["stream"] or 0, table.ctypes.data
    if described["cooperative"]:
        checked(cuda.cuLaunchCooperativeKernel(*call))
    else:
        checked(cuda.cuLaunchKernel(*call, 0))


def upload(matrix):
    address = checked(cuda.cuMemAlloc(matrix.nbytes))
    checked(cuda.cuMemcpyHtoD(address, matrix.ctypes.data, matrix.nbytes))
    return {"data": int(address), "shape": matrix.shape, "strides": (matrix.shape[1], 1)}


def main(file):
    checked(cuda.cuInit(0))
    checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(0))))
    generation = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    built = json.loads(file.read_text())["architectures"].values()
    fitting = [each for each in built if each["runs_on"][0] <= generation <= each["runs_on"][1]]
    if not fitting:
        sys.exit(f"{file} has no CUBIN for sm_{generation}")
    architecture = fitting[-1]
    module = checked(cuda.cuModuleLoadData((file.parent / architecture["cubin"]).read_bytes()))

    random = np.random.default_rng()
    a, b = (random.integers(-1, 3, shape).astype(np.float16) for shape in ((M, K), (K, N)))
    c = np.full((M, N), np.nan, np.float16)
    arguments = [*map(upload, (a, b, c)), {"value": attribute("MULTIPROCESSOR_COUNT")}]
    for each in plan(architecture, arguments):
        launch(module, each)
    checked(cuda.cuMemcpyDtoH(c.ctypes.data, arguments[2]["data"], c.nbytes))
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    print(f"{architecture['cubin']}: all {M} x {N} elements are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
