from contextlib import contextmanager

from cute.compiler.decorators import Call
from cute.kernels import variants


@contextmanager
def compiled_kernels(monkeypatch):
    """Gives a list, which is left with every function that was compiled here and has kernels."""
    made, original = [], Call.compile

    def recording(*arguments, **options):
        made.append(function := original(*arguments, **options))
        return function

    monkeypatch.setattr(Call, "compile", recording)
    variants.clear_caches()
    yield made
    variants.clear_caches()
    made[:] = [each for each in made if each._program.trace.has_kernels]
