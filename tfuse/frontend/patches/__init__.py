"""What tfuse replaces in torch while it compiles. `torch_table.py` lists it all."""
