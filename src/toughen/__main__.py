from toughen.cli import main

raise SystemExit(main())
