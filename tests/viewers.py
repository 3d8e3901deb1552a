"""Real programs that open what pib_jax writes: Chromium and pdfLaTeX."""

import contextlib
import functools
import http.server
import os
import shutil
import subprocess
import threading

import pytest

# The pixels of each picture on an export's page.
SEEN = """() => [...document.querySelectorAll("article canvas")].reverse().map(
  c => [...c.getContext("2d").getImageData(0, 0, c.width, c.height).data])"""


def program(*names):
    """The first of these on the PATH; without one the test skips, or fails in CI."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {names[0]}")
    return found


@contextlib.contextmanager
def browse(path, scripts=0):
    """Yields the loaded page, and then checks that it raised no error and asked for nothing."""
    from playwright.sync_api import sync_playwright

    chromium = program("chromium", "chromium-browser", "google-chrome")
    trouble, address = [], path.resolve().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_context(offline=True).new_page()
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda sent: sent.url != address and trouble.append(sent.url))
        page.goto(address)
        assert page.locator("script").count() == scripts
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        yield page
        browser.close()
    assert not trouble


@contextlib.contextmanager
def served(folder):
    """The folder's page in Chromium, which may reach this one server and nothing else."""
    from playwright.sync_api import sync_playwright

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as p,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, trouble = f"http://127.0.0.1:{server.server_port}/", []
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = p.chromium.launch(executable_path=program("chromium"), args=flags)
        page = browser.new_page()
        page.on("pageerror", trouble.append)
        page.on("request", lambda sent: address in sent.url or trouble.append(sent.url))
        try:
            page.goto(address)
            yield page
        finally:
            browser.close()
            server.shutdown()
    assert not trouble


def compile_latex(table):
    """Typesets a file that holds a table, and returns the text of the PDF."""
    document = table.with_name("document.tex")
    document.write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\pdfpagewidth=60cm\begin{document}"
        rf"\input{{{table.name}}}\end{{document}}"
    )
    options = {"cwd": table.parent, "capture_output": True, "text": True, "errors": "replace"}
    flags = ["-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"]
    done = subprocess.run([program("pdflatex"), *flags, document.name], **options)
    assert done.returncode == 0, done.stdout[-2000:]
    return subprocess.run([program("pdftotext"), "-layout", "document.pdf", "-"], **options).stdout
