"""The `lossmith` command. It translates arguments and holds no statistics.

Each command imports the library inside its own body, so that `--help` answers without loading NumPy.
"""

from lossmith.cli.app import main

__all__ = ["main"]
