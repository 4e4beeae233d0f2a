"""`python -m planish` is the `planish` command."""

import sys

from planish.cli.main import main

sys.exit(main())
