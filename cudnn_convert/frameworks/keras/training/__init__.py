"""What a rewrite keeps so that training goes on: compile settings and the optimizer's state."""
