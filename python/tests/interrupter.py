"""Ctrl-C at a known moment."""

import signal
import sys
import threading
import time


def interrupt_next_call():
    """Sends SIGINT to this thread once it has released the GIL on the caller's next line."""
    frame, main = sys._getframe(1), threading.get_ident()
    line = frame.f_lineno + 1

    def interrupt():
        while frame.f_lineno != line:
            time.sleep(0.01)
        signal.pthread_kill(main, signal.SIGINT)

    # A job that a shell starts in the background ignores SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The other thread now gets the GIL only when this one releases it.
    sys.setswitchinterval(1000)
    threading.Thread(target=interrupt).start()
