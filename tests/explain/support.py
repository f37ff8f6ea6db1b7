"""Kernels with one access, and naive reference models of the hardware's rules."""

import numpy as np

import cute


def explained(function, *arguments, arch="sm_90a"):
    (kernel,) = cute.compile[cute.GPUArch(arch)](function, *arguments).explain().kernels
    return kernel


def launching(kernel, **sizes):
    @cute.jit
    def launch(*arguments):
        kernel(*arguments).launch(**{"block": 32, **sizes})

    return launch


def at(kernel, expression):
    (found,) = (each for each in kernel.accesses if each.expression == expression)
    return found


def floats(*shape):
    return np.zeros(shape, np.float32)


def word_wavefronts(words):
    return max(sum(word % 32 == bank for word in set(words)) for bank in range(32))
