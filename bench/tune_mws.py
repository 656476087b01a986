"""The same as `python -m fastk tune`."""

import sys

from fastk.cli.commands import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])
