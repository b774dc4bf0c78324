from exportgate.cli import main

raise SystemExit(main())
