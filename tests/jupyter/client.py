"""A real kernel, driven over its sockets as a browser would drive it."""

import ast
import os
import queue
import sys
import time
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

REPO = Path(__file__).resolve().parents[2]
PATIENCE = 90
STACKS = ["current", "ipykernel-6.17", "ipykernel-7.1"]  # the supported ones
WIDGET = "application/vnd.jupyter.widget-view+json"

SETUP = """
import gc, sys, threading, time, warnings, weakref
import torch, trainwidget as tw

torch.manual_seed(0)
X = torch.randn(64, 4)
data = X, (X.sum(dim=1) > 0).long()
FOREVER = 10**6

def make(hook=None):
    model = torch.nn.Linear(4, 2)
    if hook:
        model.register_forward_pre_hook(lambda *_: hook() and None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return tw.Trainer(model, optimizer, torch.nn.CrossEntropyLoss())

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def stack_folder(stack):
    """Where `make test` has put the packages of an older Jupyter stack."""
    folder = Path(sys.prefix, "stacks", stack)
    if not (folder / ".done").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"The stack {stack} is not installed. `make test` installs it.")
    return folder


class _Manager(KernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel", "-f", "{connection_file}"])


class Kernel:
    """jupyter_client starts it in a session of its own, so an interrupt reaches it alone."""

    def __init__(self, folder, stack="current", **variables):
        path = [REPO] if stack == "current" else [stack_folder(stack), REPO]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "IPYTHONDIR": str(folder / "ipython"),
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        self.stack, self.log = stack, folder / "kernel.log"
        self.manager = _Manager()
        with self.log.open("w") as log:
            self.manager.start_kernel(cwd=folder, env=environment, stdout=log, stderr=log)
        self.process = self.manager.provisioner.process
        self.client = self.manager.client()
        self.client.start_channels()
        self.messages = []  # everything published, in order
        self.widgets = {}  # the state of each open widget, by its comm
        self._cells, self._replies, self._idle = [], {}, set()
        try:
            self.client.wait_for_ready(PATIENCE)
            self.run(SETUP)
        except BaseException:
            self.close()
            raise

    def send(self, kind, content, metadata=None):
        message = self.client.session.msg(kind, content, metadata=metadata)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def submit(self, code, cell=None, *, interactive=True, **content):
        """Queue a cell, and return the id of the request."""
        content = {"code": code, "silent": False, "allow_stdin": interactive, **content}
        metadata = {"cellId": os.urandom(8).hex() if cell is None else cell}
        request = self.send("execute_request", {"stop_on_error": False, **content}, metadata)
        self._cells.append(request)
        return request

    def reply(self, request):
        self.until(lambda: request in self._replies and request in self._idle)
        return self._replies[request]

    def is_done(self, request):
        return request in self._replies

    def is_acknowledged(self, request):
        return request in self._idle

    def finish(self, request):
        reply = self.reply(request)
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", [str(reply)]))
        return request

    def run(self, code, cell=None, **options):
        return self.finish(self.submit(code, cell, **options))

    def value(self, expression):
        request = self.submit("", silent=True, user_expressions={"it": f"repr(({expression}))"})
        result = self.reply(request)["user_expressions"]["it"]
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert time.monotonic() < deadline, f"Waited in vain.\n{self.log.read_text()}"
            self._read()
        return found

    def _read(self):
        while self.client.shell_channel.msg_ready():
            reply = self.client.get_shell_msg()
            self._replies[reply["parent_header"]["msg_id"]] = reply["content"]
        try:
            self._note(self.client.get_iopub_msg(timeout=0.01))
            while self.client.iopub_channel.msg_ready():
                self._note(self.client.get_iopub_msg())
        except queue.Empty:
            pass

    def _note(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "status" and content["execution_state"] == "idle":
            self._idle.add(message["parent_header"].get("msg_id"))
        elif kind == "comm_open":
            self.widgets[content["comm_id"]] = content["data"].get("state", {})
        elif kind == "comm_close":
            self.widgets.pop(content["comm_id"], None)
        elif kind == "comm_msg" and content["data"].get("method") == "update":
            self.widgets.get(content["comm_id"], {}).update(content["data"]["state"])

    def published(self, kind, request=None):
        return [
            message["content"]
            for message in self.messages
            if message["msg_type"] == kind
            and request in (None, message["parent_header"].get("msg_id"))
        ]

    def text(self, request=None):
        return "".join(content["text"] for content in self.published("stream", request))

    def button(self, name):
        """Wait for an enabled button of that name, and return the newest one's comm."""

        def newest():
            for comm, state in reversed(self.widgets.items()):
                if state.get("description") == name and not state.get("disabled"):
                    return comm
            return None

        return self.until(newest)

    def click(self, name):
        return self.send("comm_msg", click_on(self.button(name)))

    def says(self, words):
        return any(words in str(value) for s in self.widgets.values() for value in s.values())

    def reset(self):
        """Leave the kernel as a test expects to find it."""
        if not all(map(self.is_done, self._cells)):  # a failed test left its cell running
            self.manager.interrupt_kernel()
        self._cells.clear()
        self.run("for each in tw.runs(): each.stop()")
        self.messages.clear()
        self.widgets.clear()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def click_on(comm):
    return {"comm_id": comm, "data": {"method": "custom", "content": {"event": "click"}}}
