import runpy
import sys

from simulated_gpu import install

install()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
