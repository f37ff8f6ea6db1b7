"""Instructions and targets as data. The tracer, the lowering and the back ends all read it.

The modules here hold what all vendors share. Importing a vendor's package adds its part to them.
"""

from cute.isa import nvidia  # noqa: F401  (first, so that lists of targets start with its own)

# isort: split
from cute.isa import amd  # noqa: F401
