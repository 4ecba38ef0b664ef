"""What the tests run in other processes."""

import signal

import trainwidget as tw
from tests.support import blobs, loader, trainer


def paused_job(folder, epochs=3):
    options = {"folder": folder, "if_exists": "resume", "show": False, "paused": True}
    trainer().start(loader(), blobs(30), epochs=epochs, **options).wait(timeout=200)


def job_on_a_full_disk(folder, results):
    """From step 8 to step 15 no file can grow beyond 1,000 bytes."""
    import resource
    import warnings

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        options = {"checkpoint_every": tw.Every(steps=2), "paused": True, "show": False}
        run = trainer().start(loader(), epochs=3, folder=folder, **options)
        run.advance(8)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
        run.advance(7)
        during = tw.storage.read_checkpoint(folder)["progress"]["step"]
        litter = [each.name for each in folder.glob("*.pt.partial")]
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        run.resume()
        run.wait()
    results.send((during, litter, [str(each.message) for each in said]))
