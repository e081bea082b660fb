"""What formats share below the level of tensors: bounded access to files, zips and pickles."""
