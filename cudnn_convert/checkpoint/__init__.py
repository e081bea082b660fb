"""What a framework takes and gives."""
