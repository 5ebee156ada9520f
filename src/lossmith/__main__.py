from lossmith.cli import main

raise SystemExit(main())
