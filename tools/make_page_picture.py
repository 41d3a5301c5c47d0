"""Photograph a page that `--html` wrote, as docs/page.png. Run as `python -m tools.make_page_picture PAGE`.

The README's is that of `onnxpass inspect resnet-50.onnx --dim '*=224,batch_size=1'`.
"""

import sys
from pathlib import Path

from tests.browser import chromium

if __name__ == "__main__":
    with chromium() as tab:
        tab.call("Emulation.setScrollbarsHidden", hidden=True)
        tab.open(Path(sys.argv[1]), width=1360, height=800)
        (Path(__file__).parents[1] / "docs" / "page.png").write_bytes(tab.screenshot())
