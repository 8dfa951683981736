"""`python -m resilient_loader`."""

import sys

from resilient_loader.cli import main

# Plain grain, which `bench` runs, imports the main module again in each of its workers.
if __name__ == "__main__":
    sys.exit(main())
