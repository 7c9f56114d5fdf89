"""`python -m batchstudio`."""

import sys

from batchstudio.cli import main

sys.exit(main())
