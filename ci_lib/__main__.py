from ci_lib.cli import main

raise SystemExit(main())
