"""The hunt for cliffs: pieces of real models are collected into a suite file, and a run of it is ranked."""
