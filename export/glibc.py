"""Linking against the symbol versions of an old glibc, so that a bundle suits a manylinux wheel.

A linker binds each function to its newest version in this machine's glibc, and the result then
needs that glibc. So the libraries whose functions have gained versions are replaced, for the link
alone, with stubs that define the old ones. Every later glibc still has those.
"""

from __future__ import annotations

import platform

_FIRST_VERSIONS = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10
    exp2 expm1 fabs floor fma fmax fmin fmod hypot ldexp log log10 log1p log2 nearbyint pow
    remainder rint round sin sincos sinh sqrt tan tanh trunc"""
_THREADS = "atfork create detach join key_create getspecific setspecific once sigmask"
_SEMAPHORES = "init post wait trywait timedwait"


def stub_sources() -> dict[str, tuple[str, str]]:
    """The C source and the linker's version script of each stub, by its library's file name."""
    first = _FIRST_VERSIONS[platform.machine()]
    threads = [f"pthread_{name}" for name in _THREADS.split()]
    libraries = {
        "libdl.so.2": {first: ["dlopen", "dlsym", "dlerror"]},
        "libpthread.so.0": {first: threads + [f"sem_{name}" for name in _SEMAPHORES.split()]},
        "libm.so.6": {
            first: [name + suffix for name in _MATH.split() for suffix in ("", "f")],
            "GLIBC_2.25": ["roundeven", "roundevenf"],
        },
    }
    return {
        file: (
            "".join(f"void {name}(void) {{}}\n" for names in versions.values() for name in names),
            "".join(f"{key} {{ {'; '.join(names)}; }};\n" for key, names in versions.items()),
        )
        for file, versions in libraries.items()
    }
