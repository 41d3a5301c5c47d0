import sys

from onnxpass.cli import main

sys.exit(main())
