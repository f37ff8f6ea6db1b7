"""`cute.jax.custom_op` on JAX's default platform. `test_jax.py` runs this file."""

import doctest
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tvm_ffi

import cute
from cute.runtime import make_fake_compact_tensor
from tests.export.support import ROOT
from tests.helpers import refused

equal = np.testing.assert_array_equal


@cute.kernel
def pairs_kernel(y, scale, x):
    i = cute.arch.block_idx()[0]
    at = (cute.arch.block_idx()[1],) * (cute.rank(y) - 1)
    y[(*at, i)] = ((x[(*at, 2 * i)] + x[(*at, 2 * i + 1)]) * scale).to(y.element_type)


@cute.jit
def add_pairs(y, scale, x):
    """Its result comes first, unlike in a custom call. A matrix is a batch of vectors."""
    pairs_kernel(y, scale, x).launch(grid=(*y.shape[::-1], 1)[:2])


@cute.kernel
def accumulate_kernel(total, xs, count):
    for x in xs:
        total[cute.arch.block_idx()[0]] += x[cute.arch.block_idx()[0]] * count


@cute.jit
def accumulate(xs, total, count=1):
    accumulate_kernel(total, xs, count).launch(grid=cute.size(total))


def backward(inputs, result, gradient):
    return None, jnp.repeat(gradient, 2) * inputs[0]


def halving(**options):
    return cute.jax.custom_op(add_pairs, outputs={"y": lambda x: (x.shape[0] // 2,)}, **options)


def expected(scale, x):
    return (x[..., ::2] + x[..., 1::2]) * scale


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_kernel_runs_inside_jit_with_no_callback(dtype):
    operation, x = halving(), jnp.arange(8, dtype=dtype)
    function = jax.jit(lambda x: operation(0.5, operation(2, x + 1)) - 1)
    equal(function(x), expected(0.5, expected(2, x + 1)) - 1)
    equal(operation(x=x, scale=3.0), expected(3, x))
    text = function.lower(x).as_text()
    assert text.count("custom_call @cute.") == 2 and "callback" not in text


@pytest.mark.parametrize("method", ["sequential", "broadcast_all"])
def test_vmap_and_gradients(method):
    operation = halving(backward=backward, vmap_method=method)
    x = jnp.arange(24.0).reshape(6, 4)
    equal(jax.jit(jax.vmap(operation, (None, 1)), static_argnums=0)(2.0, x), expected(2, x.T))
    ours, theirs = (
        jax.jit(jax.vmap(jax.grad(lambda x, f=f: (f(2.0, x) ** 2).sum())))(x)
        for f in (operation, expected)
    )
    equal(ours, theirs)


def test_a_written_input_is_returned_and_the_original_is_kept():
    operation, x = cute.jax.custom_op(accumulate, mutates=["total"]), jnp.arange(3)
    equal(jax.jit(lambda x: operation([x, x + 1], x, 2) + x)(x), 6 * x + 2)
    equal(operation([x], x), [0, 2, 4])
    equal(x, [0, 1, 2])


def test_compiled_functions_and_bundles(tmp_path):
    def compiled(dtype):
        n = cute.sym_int()
        y, x = (make_fake_compact_tensor(dtype, (extent,)) for extent in (n // 2, n))
        return cute.compile(add_pairs, y, 1.0, x, out_idx="y")

    builds, device = [compiled(cute.Float32), compiled(cute.Float16)], jax.default_backend()
    cute.export.save(builds, tmp_path, "f", device="cpu" if device == "cpu" else "cuda")
    for function, dtype in [(builds[0], "float32"), (cute.export.load(tmp_path, "f"), "float16")]:
        operation, x = cute.jax.custom_op(function), jnp.arange(6, dtype=dtype)
        equal(jax.jit(operation, static_argnums=0)(2.0, x), expected(2, x))
    with refused(cute.ArgumentError, "no variant", "Float16"):
        operation(2.0, jnp.arange(6))


def test_a_library_function_with_a_workspace():
    x, target = jnp.arange(12.0).reshape(3, 4) % 5, jnp.array([0, 3, 1])
    loss = cute.jax.custom_op(cute.kernels.compile(cute.kernels.cross_entropy, x, target))
    wanted = -jax.nn.log_softmax(x)[jnp.arange(3), target].mean()
    np.testing.assert_allclose(jax.jit(loss)(x, target), wanted, rtol=1e-5)


def test_the_manuals_example(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S)
    example = next(each for each in blocks if "cute.jax" in each).replace(
        "\njax.jit", "\ny = jax.jit"
    )
    (script := tmp_path / "example.py").write_text(
        doctest.script_from_examples(blocks[0]) + example
    )
    equal(runpy.run_path(str(script))["y"], np.full((4, 100), 3))


def test_mistakes():
    x = jnp.ones(4)
    with refused(cute.ArgumentError, "JAX passes it as an array", "static_argnums"):
        jax.jit(cute.jax.custom_op(accumulate, mutates=["total"]))([x], x, 2)
    with refused(cute.ArgumentError, "cute.jax.custom_op"):
        jax.jit(lambda x: accumulate([x], x))(x)
    with refused(cute.ArgumentError, "backward(inputs, results, gradient)"):
        halving(backward=lambda ctx, gradient: gradient)
    with refused(cute.ArgumentError, "no derivative"):
        jax.grad(lambda x: halving()(1.0, x).sum())(x)
    with pytest.raises(cute.ArgumentError, match="writes `total`"):
        cute.jax.custom_op(accumulate, mutates=["xs"])([x], x)
    with pytest.raises(cute.ArgumentError, match="for each of its 2 inputs"):
        jax.grad(lambda x: halving(backward=lambda *_: x)(1.0, x).sum())(x)
    with refused(cute.ArgumentError, "not a JAX array"):
        halving()(1.0, tvm_ffi.from_dlpack(np.ones(4)))
    with refused(cute.ArgumentError, "cannot call add_pairs"):
        halving()(x)
