from newtongue.cli.main import main

raise SystemExit(main())
