from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
TELLING = f"""
class Tell(tw.Callback):
    def on_epoch_end(self, context):
        context.run.log_images("bars", torch.rand(8, 3 * context.progress.epoch + 2))
        context.run.log_text("{MARKUP}", f"{MARKUP} {{context.progress.step}}")
"""


def test_a_slider_holds_its_step_or_follows_the_run_and_samples_follow_a_rewind(desk):
    desk.execute(TELLING)
    desk.show("run = start(paused=True); trainer.add_callback(Tell()); run.advance(30)", "Paused")
    image, text = desk.part(".tw-sample img"), desk.part(".tw-sample-text")
    expect(image).to_have_js_property("naturalWidth", 11)
    slider = desk.part(".tw-sample-slider").first
    slider.press("ArrowLeft")
    expect(image).to_have_js_property("naturalWidth", 8)
    desk.execute("run.advance(10)")
    expect(text).to_have_text(f"{MARKUP} 40")
    expect(desk.part(".tw-sample .tw-view-step")).to_have_text(["step 20", "step 40"])
    slider.press("End")
    expect(image).to_have_js_property("naturalWidth", 14)
    desk.execute("run.rewind(15)")
    expect(desk.part(".tw-sample .tw-view-step")).to_have_text(["step 10", "step 10"])
    desk.execute("run.rewind(0)")
    expect(desk.part(".tw-sample")).to_have_count(0)
