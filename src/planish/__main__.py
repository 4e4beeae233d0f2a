"""`python -m planish` is the `planish` command."""

import sys

from planish.tools.cli import main

sys.exit(main())
