"""The passes with which LLVM optimizes a kernel.

At level 3 they are those of ``default<O3>``, in its order, without those for C++, OpenMP and
profiles, and with five runs of instcombine where it has eight. The vectorizers run only on request:
the SLP vectorizer is slow on a tile's long vectors, and ``default<O3>`` ignores the option that
turns it off.
"""

from __future__ import annotations

_COMBINE = "instcombine<no-verify-fixpoint>"
_SIMPLIFY = "simplifycfg<switch-range-to-icmp>"
_MERGING = "switch-range-to-icmp;switch-to-arithmetic;hoist-common-insts;sink-common-insts"
_SWITCHES = "forward-switch-cond;switch-to-lookup;no-keep-loops"

_BEFORE_INLINING = f"""
    nvvm-reflect function(nvvm-intr-range,lower-expect,simplifycfg,sroa,early-cse) ipsccp globalopt
    function({_COMBINE},{_SIMPLIFY}) always-inline
"""
_SIMPLIFICATION = f"""
    sroa early-cse<memssa> speculative-execution<only-if-divergent-target> jump-threading
    correlated-propagation {_SIMPLIFY} {_COMBINE} aggressive-instcombine {_SIMPLIFY} reassociate
    constraint-elimination loop-mssa(loop-instsimplify,loop-simplifycfg,licm<no-allowspeculation>
    loop-rotate,licm,simple-loop-unswitch<nontrivial>) {_SIMPLIFY} {_COMBINE}
    loop(loop-idiom,indvars,loop-deletion,loop-unroll-full) sroa vector-combine mldst-motion gvn
    sccp bdce {_COMBINE} jump-threading correlated-propagation adce memcpyopt dse loop-mssa(licm)
    simplifycfg<{_MERGING}>
"""
_LOOPS = "float2int lower-constant-intrinsics loop(loop-rotate,loop-deletion)"
_BRANCHES = f"infer-alignment simplifycfg<{_MERGING};{_SWITCHES}>"
_VECTORIZERS = f"{_COMBINE} loop-vectorize {_BRANCHES} slp-vectorizer vector-combine {_COMBINE}"
_UNROLLING = f"""
    loop-unroll<O3> sroa<preserve-cfg> infer-alignment {_COMBINE} loop-mssa(licm)
    alignment-from-assumptions instsimplify div-rem-pairs {_SIMPLIFY}
"""


def pipeline(opt_level: int, *, packs: bool) -> str:
    """With `packs`, scalar operations are combined into instructions that take two values."""
    if opt_level != 3:
        return f"default<O{opt_level:d}>"

    def listed(*parts: str) -> str:
        return ",".join(" ".join(parts).split())

    late = listed(_LOOPS, _VECTORIZERS if packs else f"{_BRANCHES} vector-combine", _UNROLLING)
    inlining = f"cgscc(inline,function({listed(_SIMPLIFICATION)}),function-attrs)"
    return listed(_BEFORE_INLINING, inlining, f"globaldce function({late}) globaldce")
