"""`hal run` as a script: python examples/generate.py MODEL --prompt "Why is the sky blue?" """

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    runpy.run_module("hal", run_name="__main__")
