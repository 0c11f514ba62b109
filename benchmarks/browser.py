"""Load a model folder with transformers.js in Chromium, and show what it gives and where its nodes run.

    python benchmarks/browser.py PACKAGE FOLDER text-generation|feature-extraction|text2text-generation [wasm|webgpu]

PACKAGE is the folder of @huggingface/transformers in a node_modules. WebGPU runs on SwiftShader, the software Vulkan
driver that comes with Chromium, so it shows what loads and where, and nothing of a GPU's speed.
"""

import functools
import http.server
import re
import shutil
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from playwright.sync_api import sync_playwright

SCRIPT = """async ([task, device]) => {
  const { env, pipeline } = await import("/library/transformers.js");
  Object.assign(env, { localModelPath: "/", allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
  // The build of the runtime that the library chose, from here and not from its CDN.
  const wasm = env.backends.onnx.wasm, local = (address) => "/runtime/" + address.split("/").pop();
  const paths = wasm.wasmPaths;
  wasm.wasmPaths = paths.wasm ? { mjs: local(paths.mjs), wasm: local(paths.wasm) } : "/runtime/";
  env.backends.onnx.logLevel = "verbose";
  const run = await pipeline(task, "model", { device, session_options: { logSeverityLevel: 0 } });
  const result = await run("The capital of France is", { max_new_tokens: 8, do_sample: false, pooling: "mean" });
  return [env.version, result.data ? [...result.data.slice(0, 4)] : result[0].generated_text];
}"""
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-features=Vulkan"]


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def placements(log: list[str]) -> dict[str, Counter[str]]:
    """The op types on each provider, from the runtime's verbose log."""
    found: dict[str, Counter[str]] = {}
    provider = ""
    for line in (line for line in log if "VerifyEachNodeIsAssignedToAnEp" in line):
        if heading := re.search(r"(All nodes|Node\(s\)) placed on \[(\w+)\]", line):
            provider = heading[2]
            found.setdefault(provider, Counter())
        elif node := re.search(r"\]\s+(\w+) \(", line):
            found[provider][node[1]] += 1
    return found


def main(package: Path, folder: Path, task: str, device: str = "wasm") -> None:
    runtime = next(
        found for above in (package, *package.parents) if (found := above / "node_modules/onnxruntime-web").is_dir()
    )
    with tempfile.TemporaryDirectory() as site, sync_playwright() as playwright:
        for name, place in {"library": package / "dist", "runtime": runtime / "dist", "model": folder}.items():
            Path(site, name).symlink_to(place)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=site))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=WEBGPU * (device == "webgpu")
        )
        page, log = browser.new_page(), []
        page.on(
            "console",
            lambda message: log.append(message.text) if "Ep]" in message.text or "rror" in message.text else None,
        )
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        try:
            print(*page.evaluate(SCRIPT, [task, device]))
        finally:
            print(*(line[:300] for line in log if "[E:" in line), sep="\n", end="")
        for provider, ops in placements(log).items():
            print(f"{provider}:", ", ".join(f"{count} {op}" for op, count in ops.most_common()) or "all nodes")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), *sys.argv[3:])
