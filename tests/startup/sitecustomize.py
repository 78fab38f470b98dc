"""Python imports this as each test job starts, since tests/support.py puts its folder on the path.

Importing torch makes a million objects and no garbage. Collecting them again and again, and once more at
exit, is a third of a short job's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
