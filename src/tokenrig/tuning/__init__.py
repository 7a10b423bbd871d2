"""`tokenrig tune`: tries engines and settings under load, and picks the best.

Each candidate first gets one short trial, which is called screening. The best few then run several
more rounds, called the final. `search.py` decides what runs next, `tuner.py` runs it, and
`ranking.py` compares the results.
"""
