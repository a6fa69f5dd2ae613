"""`python -m gpu_ppls` is the `gpu-ppls` command."""

from gpu_ppls.cli import main

raise SystemExit(main())
