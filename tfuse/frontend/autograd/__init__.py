"""AOTAutograd's side: from Dynamo's graph to a forward and a backward of ATen ops, and their calls."""
