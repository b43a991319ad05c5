from purejaxppo.cli import main

raise SystemExit(main())
