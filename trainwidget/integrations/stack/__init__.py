"""The frames that run a user's loop: what its code says, and which variables it uses.

A loop goes back without being left. It stands at the very line where it stood then, so with its
state put back, the code that follows is the code that followed then.
"""
