"""What is particular to one training library."""
