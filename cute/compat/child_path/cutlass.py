"""Only on the path of a process with the alias, for its children. Importing it installs the alias.

The import system then returns the `cutlass` that has replaced this module.
"""

import sys
from importlib import import_module

import cute.compat
from cute.compat.child_processes import is_parent_on_cpu

del sys.modules["cutlass"]
cute.compat.install(cpu=is_parent_on_cpu())
import_module("cutlass")
