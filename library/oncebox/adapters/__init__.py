"""A toolset's tools in each framework's own type. Each module needs its optional extra."""
