"""A plugin that takes away what Windows lacks, before ours is loaded."""

import os
import signal
import sys

sys.modules["fcntl"] = None
del os.fork, os.register_at_fork, os.mkfifo, os.sysconf, signal.SIGURG, signal.SIGKILL
