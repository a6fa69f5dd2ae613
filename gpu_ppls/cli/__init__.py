"""The `gpu-ppls` command."""

from gpu_ppls.cli.entry import main

__all__ = ["main"]
