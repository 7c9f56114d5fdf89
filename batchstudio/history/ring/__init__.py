"""The rows on the device, and the programs that read and write them."""
