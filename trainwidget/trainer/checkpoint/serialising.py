"""The trainer's state in types that load without running code."""

from typing import Any

from ...storage.checkpoints import NotPlain, plain


def plain_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, NotPlain]]:
    """The state, and what had to be left out of it with the reason."""
    left_out: dict[str, NotPlain] = {}

    def leave_out_of_scheduler(obstacle: NotPlain) -> None:
        if not callable(obstacle.value):  # a function is there again once it is rebuilt
            left_out["a part of the scheduler's state"] = obstacle

    scheduler = plain(state["rates"]["scheduler"], "state_dict()", leave_out_of_scheduler)
    rates, callbacks = state["rates"] | {"scheduler": scheduler}, {}
    for key, own in state["callbacks"].items():
        try:
            callbacks[key] = plain(own, "state_dict()")
        except NotPlain as obstacle:
            left_out[f"the state of the callback {key.partition(' ')[2]}"] = obstacle
    return plain(state | {"rates": rates, "callbacks": callbacks}, "state"), left_out
