"""A Jupyter server on loopback, and a notebook on it that Playwright drives."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil

REPO = Path(__file__).resolve().parents[1]
PATIENCE = 90  # seconds; generous, because the machine may be loaded
QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}


def launch_chromium(playwright):
    """A Chromium on PATH, or else the one that Playwright installed."""
    names = ("chromium", "chromium-browser", "google-chrome")
    found = next(filter(None, map(shutil.which, names)), None)
    return playwright.chromium.launch(executable_path=found, args=QUIET_CHROMIUM)


class Server:
    """``app`` is "jupyterlab", "notebook" or "voila". Kernels run in ``kernel_python``."""

    def __init__(self, folder, app="jupyterlab", *, python=sys.executable, kernel_python=None):
        self.app, self.token = app, secrets.token_hex(16)
        self.root, self.log = Path(folder, "notebooks"), Path(folder, "server.log")
        self.root.mkdir(parents=True, exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        environment = _environment(Path(folder), kernel_python or python)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [str(python), "-m", app, "--no-browser", *self._options(port)],
                cwd=self.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._wait_until_up()
        except BaseException:
            self.close()
            raise

    def _options(self, port):
        if self.app == "voila":
            return ["--Voila.ip=127.0.0.1", f"--port={port}", f"--token={self.token}"]
        return [
            "--ServerApp.ip=127.0.0.1",
            f"--ServerApp.port={port}",
            "--ServerApp.port_retries=0",
            "--ServerApp.allow_root=True",
            f"--IdentityProvider.token={self.token}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.news_url=",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]

    def _wait_until_up(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.request("/" if self.app == "voila" else "/api/status")
                return
            time.sleep(0.1)
        raise RuntimeError(f"{self.app} did not start:\n{self.log.read_text()}")

    def request(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=PATIENCE) as response:
            return response.read()

    def write(self, cells, name=None):
        """Write a notebook with these code cells, and return its file name."""
        name = name or f"test-{secrets.token_hex(4)}.ipynb"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)
        return name

    def address(self, name):
        route = {
            "jupyterlab": f"lab/workspaces/{Path(name).stem}/tree",
            "notebook": "notebooks",
            "voila": "voila/render",
        }[self.app]
        return f"{self.url}/{route}/{name}?token={self.token}"

    def close(self):
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        for process in [self.process, *family]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def _environment(folder, kernel_python):
    """Settings, workspaces and a kernel of the server's own, so the user's are untouched."""

    def write(path, content):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(content))

    for plugin, values in SETTINGS.items():
        write(f"settings/@jupyterlab/{plugin}.jupyterlab-settings", values)
    argv = [str(kernel_python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {"argv": argv, "display_name": "Python 3", "language": "python"}
    write("extra/kernels/python3/kernel.json", kernel)
    return {
        **os.environ,
        "JUPYTER_PATH": str(folder / "extra"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "IPYTHONDIR": str(folder / "ipython"),
        "PYTHONPATH": str(REPO),
        "OMP_NUM_THREADS": "1",
    }


PANEL = "window.jupyterapp.shell.currentWidget"

EXECUTE = f"""async ([code, expression]) => {{
    const request = {{code, silent: true, stop_on_error: false, user_expressions: {{expression}}}};
    return (await {PANEL}.sessionContext.session.kernel.requestExecute(request).done).content;
}}"""


class Notebook:
    """A notebook in a page of its own. On Voilà only ``page`` and ``dashboard`` are of use."""

    def __init__(self, browser, server, cells=(), *, name=None, size=(1400, 1100), scale=1):
        self.server, self.name = server, server.write(cells, name) if cells else name
        self.path = server.root / self.name
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.context.set_default_timeout(PATIENCE * 1000)
        self.errors = []  # uncaught errors of the page
        self.open()

    def open(self):
        """Open a page on the notebook: at first, and again after ``page.close()``."""
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(self.server.address(self.name))
        self._wait_for_kernel()

    def reload(self):
        self.page.reload()
        self._wait_for_kernel()

    def _wait_for_kernel(self):
        if self.server.app != "voila":
            kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
            self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name, args=None, *, wait=True):
        """Execute one of JupyterLab's commands, such as "notebook:run-all-cells"."""
        script = """async ([name, args, wait]) => {
            const done = window.jupyterapp.commands.execute(name, args);
            if (wait) await done;
        }"""
        self.page.evaluate(script, [name, args or {}, wait])

    def run(self, index, source=None, *, wait=True):
        """Run a cell, after replacing its code if ``source`` is given."""
        script = f"""([index, source]) => {{
            const notebook = {PANEL}.content;
            notebook.activeCellIndex = index;
            notebook.deselectAll();
            if (source !== null) notebook.activeCell.model.sharedModel.setSource(source);
        }}"""
        self.page.evaluate(script, [index, source])
        self.command("notebook:run-cell", wait=wait)

    def outputs(self, index):
        """A cell's outputs, as they would be saved."""
        return self.page.evaluate(f"{PANEL}.content.widgets[{index}].model.outputs.toJSON()")

    def execute(self, code):
        """Run code in the kernel, outside any cell. It waits behind a cell that is running."""
        self._ask(code, "None")

    def value(self, expression):
        """The value of an expression in the kernel, by way of JSON."""
        return self._ask("", expression)

    def _ask(self, code, expression):
        as_hex = f"__import__('json').dumps({expression}).encode().hex()"
        reply = self.page.evaluate(EXECUTE, [code, as_hex])
        result = reply["user_expressions"]["expression"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result.get("traceback", [str(result)]))
        return json.loads(bytes.fromhex(result["data"]["text/plain"].strip("'")))

    def until(self, expression):
        """Wait until an expression is true in the kernel."""
        deadline = time.monotonic() + PATIENCE
        while not self.value(f"bool({expression})"):
            assert time.monotonic() < deadline, f"Never true in the kernel: {expression}"
            self.page.wait_for_timeout(30)

    def save(self):
        """Save the notebook, and return it as read from its file."""
        self.command("docmanager:save")
        return nbformat.read(self.path, as_version=4)

    def dashboard(self, index=0):
        return self.page.locator(".tw-dashboard").nth(index)

    def button(self, name, index=0):
        return self.dashboard(index).get_by_role("button", name=name, exact=True)

    def close(self):
        self.context.close()
        if self.server.app != "voila":
            for session in json.loads(self.server.request("/api/sessions")):
                if session["path"] == self.name:
                    self.server.request(f"/api/sessions/{session['id']}", "DELETE")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
