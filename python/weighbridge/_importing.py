"""The lock under which NumPy, torch and the other large packages are imported at first use.

A child that is forked during another thread's import inherits that module's lock, held for ever.
So a fork waits for this lock.
"""

import os
import threading

importing = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )
