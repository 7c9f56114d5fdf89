"""Opens what a robot has logged, and reference motions.

`tables` reads the cells of a file, `columns` says what each column holds, `clock` reads the time,
and `rows` makes the channels. `motions` reads mjlab's motion files.
"""
