"""onnxruntime-web and transformers.js in headless Chromium, with models served from loopback."""

import base64
import contextlib
import http.server
import json
import re
import threading
from pathlib import Path

import numpy as np

from tests.browser import CHROMIUM, chromium

HERE = Path(__file__).parent
LIBRARY = HERE / "node_modules/@huggingface/transformers"
RUNTIME = HERE / "node_modules/onnxruntime-web/dist"
IS_INSTALLED = CHROMIUM is not None and LIBRARY.is_dir()
DEVICES = ("wasm", "webgpu")
_CALL_PIPELINE = """async (pipe, _, given, options) => {
    const result = await pipe(given, options);
    return result.tolist?.() ?? result;
}"""


class BrowserError(Exception):
    """The page's script has thrown."""


class _Handler(http.server.SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def translate_path(self, path):
        _, root, rest = f"{path}/".split("/", 2)
        self.directory = str(self.server.roots.get(root, HERE / "missing"))
        return super().translate_path(f"/{rest[:-1]}")

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A page may ask only whether a file is there.
            super().handle()

    def log_message(self, *arguments):
        pass


class Web:
    """A page that has both libraries. `roots` maps the first part of a URL's path to a folder."""

    def __init__(self, tab, server):
        self.tab = tab
        self.roots = server.roots
        self.origin = f"http://127.0.0.1:{server.server_port}"
        self.reload()

    def reload(self):
        self.tab.open(f"{self.origin}/web/package.json")

    def serve(self, folder):
        """Return a new name for the folder, under which transformers.js has cached nothing."""
        name = f"model{len(self.roots)}"
        self.roots[name] = folder
        return name

    def script(self, function, *arguments):
        """Call a JavaScript function with the exports of `page.js` and the arguments."""
        self.tab.events.clear()
        reply = self.tab.evaluate(
            f"""import('/web/page.js').then(page => ({function})(page, ...{json.dumps(arguments)})).then(
                value => ({{value}}), error => ({{error: String(error?.message ?? error)}}))"""
        )
        if "error" in reply:
            self.reload()  # After a failure, transformers.js rejects every later call.
            raise BrowserError(reply["error"])
        return reply.get("value")

    def run(self, model, *samples, device="wasm", **options):
        """Load a ModelProto in onnxruntime-web, and return its outputs for each dict of arrays."""
        content = base64.b64encode(model.SerializeToString()).decode()
        feeds = [encoded(sample) for sample in samples]
        results = self.script("(page, ...given) => page.run(...given)", content, feeds, device, options)
        return [decoded(result) for result in results]

    def ops_on_the_cpu(self, model):
        """Return the ops of a ModelProto that a WebGPU session leaves to the CPU, once for each node."""
        self.run(model, device="webgpu", logSeverityLevel=0, logVerbosityLevel=1)
        calls = self.tab.reported("Runtime.consoleAPICalled")
        found = []
        is_cpu = False
        for line in (str(call["args"][0].get("value")) for call in calls):
            if "placed on [" in line:
                is_cpu = "CPUExecutionProvider" in line
                assert not (is_cpu and "All nodes" in line), "no node is on the GPU"
            elif is_cpu and (node := re.search(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \(", line)):
                found.append(node[1])
        return found

    def with_pipeline(self, task, folder, function, *arguments, **load):
        """Call a JavaScript function with the folder's pipeline, the library and the arguments."""
        action = f"(page, ...given) => page.withPipeline({function}, ...given)"
        return self.script(action, task, self.serve(folder), load, *arguments)

    def pipeline(self, task, folder, given, options=None, **load):
        """Return what `(await pipeline(task, folder, load))(given, options)` gives."""
        return self.with_pipeline(task, folder, _CALL_PIPELINE, given, options or {}, **load)


def encoded(arrays):
    return {
        name: {"type": x.dtype.name, "dims": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
        for name, x in arrays.items()
    }


def decoded(tensors):
    return {
        name: np.frombuffer(base64.b64decode(x["data"]), x["type"]).reshape(x["dims"])
        for name, x in tensors.items()
    }


@contextlib.contextmanager
def web_page():
    """Start the server and the browser, and yield a `Web`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, chromium(webgpu=True) as tab:
        server.roots = {"web": HERE, "ort": RUNTIME, "transformers": LIBRARY / "dist"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Web(tab, server)
        finally:
            server.shutdown()
