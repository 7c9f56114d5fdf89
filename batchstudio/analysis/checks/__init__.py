"""The checks that `explain` runs. A file in this folder is found without being listed."""
