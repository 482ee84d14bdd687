from qi_cli import main

raise SystemExit(main())
