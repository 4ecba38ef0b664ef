"""The Python frames that run a loop, as state: their variables, and where each ``for`` has got to.

A loop goes back without being left. It stands at the very line where it stood then, so with these
put back, the code that follows is the code that followed then.
"""
