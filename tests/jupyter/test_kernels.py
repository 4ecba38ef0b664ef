"""What must hold on every supported ipykernel. One file, so that each kernel starts once."""

import base64
import io

import pytest
from jupyter_client.session import Session
from PIL import Image

from tests.jupyter.client import STACKS, WIDGET, click_on

FIT = "trainer = make(); run = trainer.fit(data, epochs=FOREVER)"
FIT_PAUSED = "trainer = make(); run = trainer.fit(data, epochs=FOREVER, paused=True)"
OWN_LOOP = """
trainer = make()
with tw.watch(trainer.optimizer, model=trainer.model, paused=False) as run:
    print("inside")
    while True:
        trainer.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(trainer.model(data[0]), data[1])
        loss.backward()
        trainer.optimizer.step()
        run.log(loss=loss)
print("after", run.state, run.lr)
"""


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    return request.param


def test_the_stack_is_the_one_it_claims_to_be(kernel):
    version = kernel.value("sys.modules['ipykernel'].__version__")
    assert kernel.stack == "current" or f"ipykernel-{version}".startswith(kernel.stack + ".")


def test_controls_steer_while_fit_blocks_and_queued_cells_keep_their_order(kernel):
    cells = [kernel.submit(code) for code in (FIT, "order = [run.state]", "order.append('last')")]
    kernel.click("Pause")
    kernel.button("Resume")
    kernel.click("÷2")
    kernel.click("Resume")
    kernel.button("Pause")
    assert not any(map(kernel.is_done, cells))
    kernel.click("Stop")
    for cell in cells:
        kernel.finish(cell)
    assert kernel.value("order") == ["stopped", "last"]
    assert kernel.value("[(e['kind'], e['source']) for e in run.events]") == [
        (kind, "control") for kind in ("pause", "set_lr", "resume", "stop")
    ]
    assert kernel.value("run.events[1]['lr']") == 0.05


def test_controls_steer_the_users_own_loop_while_it_blocks_its_cell(kernel):
    cell = kernel.submit(OWN_LOOP)
    kernel.click("Pause")
    kernel.button("Resume")
    kernel.click("÷2")
    kernel.click("Resume")
    kernel.button("Pause")
    assert not kernel.is_done(cell)
    kernel.click("Stop")
    kernel.finish(cell)
    assert kernel.text(cell) == "inside\nafter stopped 0.05\n"
    assert kernel.value("[(e['kind'], e['source']) for e in run.events]") == [
        (kind, "control") for kind in ("pause", "set_lr", "resume", "stop")
    ]

    cell = kernel.submit(OWN_LOOP.replace("paused=False", "paused=True"))
    kernel.click("Step")
    kernel.until(lambda: kernel.text(cell))
    kernel.manager.interrupt_kernel()
    assert kernel.reply(cell)["ename"] == "KeyboardInterrupt"
    assert kernel.value("run.state, run.events[-1]['source']") == ("stopped", "interrupt")

    headless = kernel.submit(OWN_LOOP.replace('print("inside")', "run.pause()"), interactive=False)
    assert "no control can reach it" in kernel.reply(headless)["evalue"]


def test_a_click_is_acknowledged_and_the_kernel_still_shows_as_busy(kernel):
    cell = kernel.submit(FIT_PAUSED)
    click = kernel.click("Step")
    kernel.until(lambda: kernel.is_acknowledged(click))
    kernel.until(lambda: kernel.published("status")[-1]["execution_state"] == "busy")
    kernel.click("Stop")
    kernel.finish(cell)
    assert kernel.published("status")[-1]["execution_state"] == "idle"


def test_a_click_with_a_wrong_signature_is_ignored(kernel):
    cell = kernel.submit(FIT_PAUSED)
    unsigned = Session(key=b"not the kernel's key")
    unsigned.send(kernel.client.shell_channel.socket, "comm_msg", click_on(kernel.button("÷2")))
    kernel.click("Stop")
    kernel.finish(cell)
    assert "set_lr" not in kernel.value("[e['kind'] for e in run.events]")


def test_other_widgets_wait_for_the_cell_as_usual(kernel):
    kernel.run(
        "import ipywidgets; seen = []; mine = ipywidgets.Button(description='Mine')\n"
        "mine.on_click(lambda _: seen.append(trainer.run.state))"
    )
    cell = kernel.submit(FIT_PAUSED)
    kernel.button("Resume")
    kernel.click("Mine")
    kernel.click("Stop")
    kernel.finish(cell)
    assert kernel.value("seen") == ["stopped"]


def test_a_reloaded_page_is_answered_while_fit_blocks(kernel):
    cell = kernel.submit(
        "from trainwidget.jupyter import inbox\n"
        "threading.Thread(target=lambda: until(inbox.is_blocking) or print('waiting')).start()\n"
        + FIT_PAUSED
    )
    stop = kernel.button("Stop")
    kernel.until(lambda: "waiting" in kernel.text())
    assert kernel.reply(kernel.send("kernel_info_request", {}))["implementation"] == "ipython"
    comms = kernel.reply(kernel.send("comm_info_request", {"target_name": "jupyter.widget"}))
    assert stop in comms["comms"]
    assert not kernel.is_done(cell)
    kernel.click("Stop")
    kernel.finish(cell)


def test_an_interrupt_pauses_fit_and_the_run_can_go_on(kernel):
    cell = kernel.submit(FIT_PAUSED)
    kernel.click("Resume")
    kernel.button("Pause")
    kernel.manager.interrupt_kernel()
    assert kernel.reply(cell)["ename"] == "KeyboardInterrupt"
    assert kernel.value("trainer.run.state") == "paused"
    kernel.run("step = trainer.run.progress.step; trainer.run.advance(steps=3)")
    assert kernel.value("trainer.run.progress.step - step") == 3


@pytest.mark.parametrize(("show", "interactive"), [(False, True), (True, False)])
def test_waiting_on_a_pause_that_no_control_can_end_raises(kernel, show, interactive):
    code = f"make().fit(data, epochs=1, paused=True, show={show})"
    assert "paused" in kernel.reply(kernel.submit(code, interactive=interactive))["evalue"]


def test_a_dashboard_that_is_captured_counts_as_no_control(kernel):
    kernel.run("%%capture\nrun = make().start(data, epochs=1, paused=True)")
    assert "no control can reach it" in kernel.reply(kernel.submit("run.wait()"))["evalue"]


def test_rerunning_a_cell_stops_its_runs_and_no_others(kernel):
    kernel.run("kept = []; other = make().start(data, epochs=FOREVER, paused=True)")
    code = "states = [r.state for r in kept]; kept.append(make().start(data, epochs=FOREVER))"
    kernel.run(code, "training")
    kernel.run("other", "looking")
    kernel.run(code + "  # edited", "training")
    kernel.run("other", "looking")
    assert kernel.value("states") == ["stopped"]
    assert kernel.value("kept[0].events[-1]['source']") == "system"
    assert kernel.value("kept[1].state, other.state") == ("running", "paused")


def test_where_cells_have_no_ids_the_same_code_is_a_rerun(kernel):
    kernel.run("kept = []")
    for _ in range(2):
        kernel.run("kept.append(make().start(data, epochs=1, paused=True, show=False))", "")
    assert kernel.value("[r.state for r in kept]") == ["stopped", "paused"]


def test_a_cell_run_inside_a_cell_is_no_rerun(kernel):
    kernel.run("run = make().start(data, epochs=1, paused=True); get_ipython().run_cell('1')")
    assert kernel.value("run.state") == "paused"


def test_fit_as_a_last_line_leaves_one_dashboard_and_one_finished_picture(kernel):
    cell = kernel.run("make().fit(data, data, epochs=3)")
    _style, widget, picture = kernel.published("display_data", cell)
    assert WIDGET in widget["data"]
    assert not kernel.published("execute_result", cell)
    update = kernel.published("update_display_data", cell)[-1]
    assert update["transient"] == picture["transient"]
    assert "finished after 3 epochs" in update["data"]["text/plain"]
    image = Image.open(io.BytesIO(base64.b64decode(update["data"]["image/png"])))
    image.verify()
    assert picture["transient"]["display_id"] in update["data"]["image/png"]


def test_the_picture_follows_a_click_made_after_the_cell_has_ended(kernel):
    kernel.run("run = make().start(data, epochs=FOREVER, paused=True)")
    kernel.click("Step")
    kernel.until(
        lambda: any(
            update["data"]["text/plain"].endswith("1 step")
            for update in kernel.published("update_display_data")
        )
    )


def test_what_the_training_thread_prints_reaches_no_cell(kernel):
    kernel.run(
        "import logging; log = logging.Logger('mine'); log.addHandler(logging.StreamHandler())"
    )
    kernel.run(
        "def chatter():\n"
        "    print('printed'); warnings.warn(f'warned {time.time()}'); log.error('logged')\n"
        "run = make(chatter).start(data, epochs=FOREVER, paused=True)"
    )
    cell = kernel.run("print('mine'); run.advance(steps=2)")
    output = kernel.value("run._record.output.since(0)[0]")
    assert [output.count(word) for word in ("printed\n", "UserWarning", "logged\n")] == [2, 2, 2]
    assert kernel.text() == kernel.text(cell) == "mine\n"


def test_what_the_training_thread_displays_goes_to_the_cell_that_started_it(kernel):
    code = "run = make(lambda: display('seen')).start(data, epochs=1, paused=True, show=False)"
    first = kernel.run(code)
    later = kernel.run("run.advance()")
    assert [d["data"]["text/plain"] for d in kernel.published("display_data", first)] == ["'seen'"]
    assert not kernel.published("display_data", later)


def test_a_loop_on_the_main_thread_keeps_its_prints_and_its_controls(kernel):
    cell = kernel.submit(
        "optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)\n"
        "with tw.watch(optimizer) as run:\n"
        "    print('in the cell')\n"
        "    while True:\n"
        "        optimizer.step()\n"
        "        run.log(loss=1.0)"
    )
    kernel.click("Pause")
    kernel.button("Resume")
    kernel.click("Stop")
    kernel.finish(cell)
    assert kernel.text(cell) == "in the cell\n"
