"""Support for particular training libraries."""
