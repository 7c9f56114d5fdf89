"""The log, with which a probe keeps a run: its curves, its dips and its clips."""
