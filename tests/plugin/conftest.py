import atexit
import logging


def pytest_unconfigure():
    # Each run that a test leaves attached would warn of its curriculum at exit.
    atexit.register(logging.disable)
