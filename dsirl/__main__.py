import sys

from dsirl.cli import main

sys.exit(main())
