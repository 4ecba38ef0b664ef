"""A run shares its kernel with the user's other work, and harms none of it."""

import re

import psutil
import pytest

from tests.jupyter.client import PATIENCE, Kernel

WITH_WORKERS = """
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 1, num_workers=2)
run = make().start(loader, epochs=FOREVER, paused=True)
run.advance(steps=5)
"""
FAULTY = """def faulty(times=1):
    globals()["held"] = weakref.ref(activation := torch.ones(3))
    return 1 / 0
"""
NOISY = """
def noisy():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout())
    return tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.01), torch.nn.MSELoss())
rows = torch.rand(64, 4), torch.rand(64, 9)
run = (trainer := noisy()).start(rows, steps=FOREVER, seed=0)
"""
PATCHED = """
import numpy as np
def look():
    shell = get_ipython()
    return {
        "streams": (type(sys.stdout), type(sys.stderr)),
        "events": {name: each[:] for name, each in shell.events.callbacks.items()},
        "messages": shell.kernel.shell_stream._recv_callback,
        "numpy": np.random.get_bit_generator(),
        "profile": sys.getprofile(),
        "filters": [each for each in warnings.filters if "trainwidget" in str(each)],
    }
before = look()
changed = lambda: [name for name, now in look().items() if now != before[name]]
"""
ON_MPS = """
def on_mps():
    trainer = make()
    trainer.model.bias.__class__ = type("OnMps", (torch.nn.Parameter,), {"is_mps": True})
    return trainer
"""


def test_pyplot_is_never_imported_and_open_figures_survive_clicks(kernel):
    kernel.run("run = make().fit(data, epochs=1)")
    (plot,) = kernel.published("execute_result", kernel.run("run.plot()"))
    assert "image/png" in plot["data"]
    assert kernel.value("'matplotlib.pyplot' in sys.modules") is False

    cell = kernel.submit(
        "import matplotlib, matplotlib.pyplot as plt\n"
        "plt.plot([1, 2])\n"
        "look = lambda: (plt.get_fignums(), plt.gcf(), dict(matplotlib.rcParams))\n"
        "before = look()\n"
        "make().fit(data, epochs=FOREVER, paused=True).plot()\n"
        "assert look() == before"
    )
    kernel.click("Step")
    kernel.until(lambda: kernel.published("update_display_data", cell))
    kernel.click("Stop")
    kernel.finish(cell)


def test_fifty_reruns_leave_no_thread_widget_or_model_behind(kernel):
    kernel.run("models = weakref.WeakSet()")
    code = "run = make().start(data, epochs=FOREVER); models.add(run.model)"
    ours = "[t for t in threading.enumerate() if t.name.startswith('trainwidget')]"
    kernel.run(code, "training")
    widgets = len(kernel.widgets)
    comms = kernel.value("len(get_ipython().kernel.comm_manager.comms)")
    for _ in range(50):
        kernel.run(code, "training")
    assert len(kernel.widgets) == widgets > 10
    assert kernel.value("len(get_ipython().kernel.comm_manager.comms)") == comms
    assert kernel.value("len(tw.runs())") == 1
    assert kernel.value(f"len({ours})") > 0

    kernel.run("del run", "training")
    kernel.run(f"until(lambda: not {ours}); gc.collect()")
    assert kernel.value("len(models)") == 0
    assert not kernel.widgets


def test_interrupting_another_cell_spares_the_run_and_its_workers(kernel):
    kernel.run(WITH_WORKERS)
    workers = psutil.Process(kernel.process.pid).children()
    assert len(workers) == 2
    cell = kernel.submit("print('asleep', flush=True); time.sleep(600)")
    kernel.until(lambda: kernel.text(cell))
    kernel.manager.interrupt_kernel()
    assert kernel.reply(cell)["ename"] == "KeyboardInterrupt"
    kernel.run("run.advance(steps=100)")
    assert kernel.value("run.state, run.progress.step") == ("paused", 105)


def test_the_dashboard_says_when_a_busy_cell_starves_the_run(kernel):
    kernel.run("run = make().start(data, epochs=FOREVER)")
    kernel.run("until(lambda: run.times.total > 1.5)")  # a cell that sleeps is not busy
    assert not any("A busy cell" in str(message["content"]) for message in kernel.messages)
    cell = kernel.submit(
        "from unittest import mock\n"
        "with mock.patch('trainwidget.core.control.turns.PATIENCE', (0.1, 0.1)):\n"
        "    while True: pass"
    )
    kernel.until(lambda: kernel.says("A busy cell is slowing this run"))
    kernel.manager.interrupt_kernel()
    kernel.reply(cell)
    kernel.until(lambda: not kernel.says("A busy cell is slowing this run"))
    assert kernel.value("[each['kind'] for each in run.events]") == ["disturbed"] * 2


def test_rerunning_a_cell_that_only_opened_a_run_does_not_stop_it(kernel):
    kernel.run("run = make().start(data, epochs=1, paused=True, show=False, folder='kept')")
    for _ in range(2):
        kernel.run("opened = tw.open_run('kept')", "looking")
    assert kernel.value("run.state, opened.state") == ("paused", "paused")


def test_a_kernel_whose_messages_cannot_be_taken_says_so_and_does_not_hang(kernel):
    cell = kernel.submit(
        "from unittest import mock\n"
        "with mock.patch('trainwidget.jupyter.inbox.can_serve', return_value=False):\n"
        "    make().start(data, epochs=1, paused=True).wait()"
    )
    assert "no control can reach it" in kernel.reply(cell)["evalue"]
    assert kernel.says("only while no cell is running")


def test_an_error_in_the_model_is_placed_in_its_cell_without_our_frames(kernel):
    defined = kernel.run(FAULTY)
    place = f"Cell In[{kernel.reply(defined)['execution_count']}], line 3"
    reply = kernel.reply(kernel.submit("trainer = make(faulty); trainer.fit(data, epochs=1)"))
    shown = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(reply["traceback"]))
    assert place in shown and "----> 3     return 1 / 0" in shown
    assert "failed resolving" not in shown and "File " not in shown
    kernel.until(lambda: kernel.says(f"{place}, in faulty"))
    assert kernel.value("gc.collect() >= 0 and held()") is None


@pytest.mark.slow
def test_an_error_in_a_process_of_its_own_is_placed_in_its_cell(kernel):
    defined = kernel.run("def broken():\n    return 1 / 0")
    kernel.run("run = make(broken).start(data, epochs=1, processes=1, show=False)")
    kernel.run("until(lambda: run.state == 'failed')")
    place = f"Cell In[{kernel.reply(defined)['execution_count']}], line 2"
    assert place in kernel.value("run._record.error_text")
    assert "Error: ZeroDivisionError" in kernel.value("str(run.summary())")


def test_a_run_left_training_on_mps_warns_once(kernel):
    kernel.run(ON_MPS)
    assert "MPS" not in kernel.text(kernel.run("on_mps().fit(data, epochs=1)"))
    assert "MPS" not in kernel.text(kernel.run("make().start(data, epochs=1, paused=True)"))
    cell = kernel.run("run = on_mps().start(data, epochs=1, paused=True)")
    assert "with run.hold()" in kernel.text(cell)
    assert not kernel.text(kernel.run("run.advance()"))


def test_ipykernel_7_0_gets_the_cure_and_a_progress_bar(tmp_path):
    kernel = Kernel(tmp_path, "ipykernel-7.0")
    try:
        said = kernel.text(kernel.run("run = make().fit(data, epochs=2)"))
        assert '%pip install "ipykernel>=7.1"' in said and "4/4" in said
        assert (kernel.value("run.state"), kernel.widgets) == ("finished", {})
    finally:
        kernel.close()


@pytest.mark.parametrize("ending", ["run.resume()", "run.resume(); run.wait()"])
def test_a_kernel_in_mid_training_shuts_down_by_itself_and_cleanly(tmp_path, ending):
    kernel = Kernel(tmp_path)
    try:
        kernel.run(WITH_WORKERS)
        workers = psutil.Process(kernel.process.pid).children()
        kernel.submit(ending)
        kernel.button("Pause")
        kernel.client.shutdown()
        assert kernel.process.wait(PATIENCE) == 0
        assert psutil.wait_procs(workers, PATIENCE)[1] == []
        assert "Fatal" not in kernel.log.read_text()
    finally:
        kernel.close()


def test_run_all_leaves_a_run_and_the_later_cells_each_their_own_numbers(kernel):
    cells = [
        NOISY,
        "torch.manual_seed(1)\nmine = [torch.rand(1).item() for _ in range(300)]",
        "get_ipython().run_cell('1')\nmine += [x.item() for x in map(torch.rand, [1] * 9000)]",
        "%%prun -q\nmine += [torch.rand(1).item() for _ in range(300)]",
        "for group in trainer.optimizer.param_groups: group['lr'] = 0.5",
        "mine.append(torch.rand(1).item()); step = run.progress.step\n"
        "while run.progress.step < step + 5: time.sleep(0.01)\n"
        "mine.append(torch.rand(1).item())",
        "run.advance(5), run.stop()",
        "again = noisy().fit(rows, steps=FOREVER, seed=0, replay=run.events, show=False)",
        "torch.manual_seed(1)",
    ]
    for request in [kernel.submit(code) for code in cells]:
        assert "Warning" not in kernel.text(kernel.finish(request))
    assert kernel.value("again.model[0].weight.equal(run.model[0].weight)")
    assert kernel.value("[each['lr'] for each in run.events if 'lr' in each]") == [0.5]
    assert kernel.value("mine == [torch.rand(1).item() for _ in mine]")


def test_a_cell_that_seeds_after_the_run_has_gone_on_beside_it_is_told(kernel):
    kernel.run("run = make().start(data, epochs=FOREVER, show=False)")
    cell = kernel.run("until(lambda: run.events); torch.manual_seed(0);")
    assert "went on beside this cell" in kernel.text(cell)
    assert kernel.value("run.events[0]['kind']") == "disturbed"


def test_what_is_patched_is_put_back_once_no_run_or_dashboard_needs_it(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run(PATCHED)
        kernel.run("run = make().fit(data, epochs=1, show=False)")
        assert kernel.value("changed()") == []

        kernel.run(
            "run.add_epochs(FOREVER); torch.rand(1); step = run._record.progress.step\n"
            "time.sleep(0.05); assert run._record.progress.step == step"
        )
        assert kernel.value("changed()") == ["streams", "events"]
        kernel.run("run.stop()")
        kernel.run("shown = make().fit(data, epochs=1); shown", "training")
        assert kernel.value("changed()") == ["events", "messages"]
        kernel.run("pass", "training")
        kernel.until(lambda: kernel.value("changed()") == [])
        assert kernel.value("shown in Out.values()")
    finally:
        kernel.close()
