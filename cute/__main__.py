import sys

from cute.cli import main

sys.exit(main())
