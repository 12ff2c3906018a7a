"""`python -m steptime`."""

from steptime.cli.main import main

raise SystemExit(main())
