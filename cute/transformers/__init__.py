"""Running the models of Hugging Face's transformers on `cute.kernels`."""

from importlib.util import find_spec

from cute.errors import CuteError

if not (find_spec("torch") and find_spec("transformers")):
    raise CuteError(
        "cute.transformers needs torch and transformers",
        fix="pip install 'opencute[transformers]'.",
    )

from cute.transformers.patching import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]
