"""Whether a checkpoint computes what another one, or a recording, does; and if not, why."""
