"""Python runs this as it starts, in the tests' own programs; tests/conftest.py puts it on their path.

They live for seconds, and a third of that went to searching PyTorch, Pulumi and the AWS SDKs for garbage: while
importing them, and again at exit. Jobs on nodes, a newcomer's install and the benchmarks start Python as it comes.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
