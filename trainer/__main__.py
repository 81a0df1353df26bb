"""`python -m tpu_trainer`, which is `tpu-trainer`."""

import sys

from tpu_trainer.cli import main

if __name__ == "__main__":
    sys.exit(main())
