"""What a framework's own checkpoint keeps for us: the rates and knobs that were set by hand."""

from ..driver import CallbackState
from ..loop import WatchedLoop


def bookmark_of(loop: WatchedLoop) -> CallbackState:
    stateful = loop.plugins.stateful
    return {
        "version": 1,
        "step": loop.position.step,
        "branch": loop.record.branch_number,
        "events": len(loop.record.events),
        "rates": loop.rates.state_dict(),
        "knobs": stateful["knobs"].state_dict()["turned"],
        "dropped": stateful["samples"].state_dict()["dropped"],
    }


def go_on_from(bookmark: CallbackState, loop: WatchedLoop) -> None:
    stateful, scheduled = loop.plugins.stateful, loop.control.scheduled
    loop.rates.load_state_dict(bookmark["rates"])
    offered = {each.name for each in loop.record.knobs}
    turned = {name: value for name, value in bookmark["knobs"].items() if name in offered}
    stateful["knobs"].load_state_dict({"turned": turned})
    stateful["samples"].load_state_dict(bookmark)
    while scheduled and scheduled[0].step < bookmark["step"]:
        scheduled.popleft()  # the checkpoint has its effect
