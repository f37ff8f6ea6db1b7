"""Instructions and targets as data. The tracer, the lowering and the back ends all read it.

The modules here hold what all vendors share. Importing a vendor's package adds its part to them.
"""

from cute.isa import nvidia  # noqa: F401
