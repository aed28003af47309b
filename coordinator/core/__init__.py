"""Every decision, and nothing else: no I/O, clock, thread or await. Time is an argument.

Start with `queue`. `machine` joins the parts, and `effects` is all that comes out.
"""
