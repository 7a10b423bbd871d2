"""The queue of runs, and the processes that execute them."""
