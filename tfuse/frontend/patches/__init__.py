"""What tfuse replaces in torch while it compiles."""
