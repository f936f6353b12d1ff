"""Worker processes, for work that could crash a service or keep the GIL from its event loop.

A worker and its parent exchange length-prefixed messages over a socket. A worker must limit its
own running time. Its parent notices one that has ended, or that is stuck without running.
"""
