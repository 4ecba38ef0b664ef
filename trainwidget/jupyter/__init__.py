"""All knowledge of IPython and ipykernel. Nothing here imports them: the kernel already has."""

from . import cells, inbox, outputs, streams, tracebacks
from .kernel import Request, has_broken_threads, in_kernel, in_voila, request, shutting_down

__all__ = [
    "Request",
    "cells",
    "has_broken_threads",
    "in_kernel",
    "in_voila",
    "inbox",
    "outputs",
    "request",
    "shutting_down",
    "streams",
    "tracebacks",
]
