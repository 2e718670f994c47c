"""The standalone API: `fuse`, `explain`, `check` and `export`, on top of the path that the backend takes."""
