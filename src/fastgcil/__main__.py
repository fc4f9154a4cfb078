"""`python -m fastgcil`, which also works from a bare checkout with PYTHONPATH=src."""

from fastgcil.engine.cli.main import main

raise SystemExit(main())
