"""The entry point of `python -m qi_cli`."""

from qi_cli import main

raise SystemExit(main())
