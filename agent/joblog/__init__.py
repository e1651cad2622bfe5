"""What a job's own output says: how far it is, what it saved, and why it failed.

It names no platform and does no I/O. `lines` reads one line, `progress` and `failure` follow one
stream's lines, `stream` feeds them, `dating` times their events, and `output` joins the streams.
"""
