import sys

from ppg_mpi.cli import main

sys.exit(main())
