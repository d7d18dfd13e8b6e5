"""The only code that may change a run. Nothing loads it unless `xla_repair` is on, or `static_shapes` is used."""
