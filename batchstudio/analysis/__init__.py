"""What is computed from a history: contacts, causes and the cross-check."""
