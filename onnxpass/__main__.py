import sys

from onnxpass.cli import script

sys.exit(script())
