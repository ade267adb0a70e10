"""CTC models on a backbone."""
