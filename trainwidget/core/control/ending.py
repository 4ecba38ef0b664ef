"""Every run ends, with its first error, whatever fails while it cleans up."""


def text_of(error: BaseException) -> str:
    """``str(error)``, which runs the user's code."""
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"
